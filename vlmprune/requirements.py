"""Refusing a transformers that is too old, before importing it fails in some obscure way."""

import re

from vlmprune.errors import UnsupportedError

OLDEST_TRANSFORMERS = (5, 17)


def check_transformers() -> None:
    from importlib.metadata import version

    found = version("transformers")
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise UnsupportedError(
            f'transformers {found} is too old: run pip install -U "transformers>={oldest}". If the llava '
            "package pinned it, install that with pip install --no-deps llava-torch, or leave it out: "
            "vlmprune's commands load its checkpoints by name"
        )
