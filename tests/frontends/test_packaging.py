"""The wheel works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from urllib.request import urlopen

import pytest
from support.paths import ROOT
from support.server import serving
from support.tiny import save_checkpoint

import vlmprune


@pytest.mark.packaging
def test_a_wheel_built_from_the_sdist_runs_elsewhere(tmp_path):
    def run(*command, **settings):
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, cwd=tmp_path, **settings
        ).stdout

    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        "site",
        next(tmp_path.glob("dist/*.whl")),
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(
        sys.executable, "-c", "import vlmprune; print(vlmprune.__file__)", env=environment
    )
    command = [
        tmp_path / "site/bin/vlmprune",
        "run",
        "--json",
        "--model",
        save_checkpoint(tmp_path / "model"),
    ]
    assert (
        json.loads(run(*command, "--method", "fastv", "--max-new-tokens", "8", env=environment))["report"][
            "image_tokens_out"
        ]
        == 8
    )
    with serving([command[0], "demo", *command[3:]], cwd=tmp_path, env=environment) as address:
        page = urlopen(address, timeout=60).read().decode()
    assert "Compare budgets" in page and ".vp-card" in page


def test_each_public_name_exists():
    assert [getattr(vlmprune, name).__name__ for name in vlmprune.__all__] == vlmprune.__all__
