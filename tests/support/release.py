"""The first release, from the repository's history, to run beside the checkout."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from support.paths import ROOT

RELEASE = "226a43a"


def run_in_release(folder, *arguments):
    """Run Python in `folder`, with the release as `vlmprune`. Returns what it prints."""
    archive = subprocess.run(["git", "archive", RELEASE, "vlmprune"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    source = folder / "release"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(source, filter="data")
    paths = [source, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}}
    where = (
        "from importlib.util import find_spec; print(find_spec('vlmprune').origin)"  # without importing it
    )
    found = subprocess.check_output([sys.executable, "-c", where], **settings)
    assert found.decode().startswith(str(source))
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True, **settings)
