"""A GPU machine as it comes: torch, transformers and their needs, with no vlmprune and no network."""

import os
import re
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

from support.paths import ROOT

PACKAGES = re.compile(
    "accelerate|annotated-doc|anyio|attrs|certifi|click|cuda-.*|filelock|fsspec|h11|hf-xet|httpcore|httpx|"
    "huggingface-hub|hypothesis|idna|iniconfig|jinja2|markdown-it-py|markupsafe|mdurl|mpmath|networkx|numpy|"
    "nvidia-.*|packaging|pillow|pluggy|psutil|pygments|pytest|pyyaml|regex|rich|safetensors|scipy|setuptools|"
    "shellingham|sortedcontainers|sympy|tokenizers|torch|torchvision|tqdm|transformers|triton|typer|"
    "typing-extensions"
)
OLDEST = ROOT / ".venv" / "transformers-5.17"


def link_packages(folder, *overlays):
    """Into a folder that stands in for site-packages. A package comes from the first place that has it."""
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
