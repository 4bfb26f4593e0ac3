"""A GPU machine as it comes: torch, transformers and their needs, with no vlmprune and no network."""

import os
import re
import sysconfig
import time
from importlib.metadata import distributions
from pathlib import Path

from support.paths import ROOT
from vlmprune.apps.bench.gpu.supervisor import run_steps

PACKAGES = re.compile(
    "accelerate|annotated-doc|anyio|attrs|certifi|click|cuda-.*|filelock|fsspec|h11|hf-xet|httpcore|httpx|"
    "huggingface-hub|hypothesis|idna|iniconfig|jinja2|markdown-it-py|markupsafe|mdurl|mpmath|networkx|numpy|"
    "nvidia-.*|packaging|pillow|pluggy|psutil|pygments|pytest|pyyaml|regex|rich|safetensors|scipy|setuptools|"
    "shellingham|sortedcontainers|sympy|tokenizers|torch|torchvision|tqdm|transformers|triton|typer|"
    "typing-extensions"
)
OLDEST = ROOT / ".venv" / "transformers-5.17"


def link_packages(folder, *overlays):
    """Into a folder that stands in for site-packages, under `python -S`. The first that has one gives it."""
    seen = set()
    folder.mkdir()
    for site in (*overlays, sysconfig.get_path("purelib")):
        for package in distributions(path=[str(site)]):
            name = re.sub("[_.]", "-", package.name.lower())
            if PACKAGES.fullmatch(name) and name not in seen:
                seen.add(name)
                record = package.read_text("RECORD").splitlines()
                for top in {re.split("[/,]", line)[0] for line in record} - {"..", "__pycache__"}:
                    if not (folder / top).is_symlink():
                        (folder / top).symlink_to(Path(site, top).absolute())
    return {**os.environ, "PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}


def troubled_part(record):
    """Steps that end in each way that one can. This module imports no torch, so a process starts quickly."""

    def fine():
        yield {"process": os.getpid()}

    def raising():
        yield {"had": 1}
        raise RuntimeError("an illegal memory access")

    def crashing():
        os._exit(9)

    def endless():
        yield {"had": 2}
        record.path.with_suffix(".stuck").touch()
        time.sleep(600)

    names = {"first": fine, "raising": raising, "second": fine, "crashing": crashing, "endless": endless}
    run_steps(record, {**names, "last": fine})


def broken_part(record):
    os._exit(7)
