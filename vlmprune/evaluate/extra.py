"""Importing lmms-eval."""

import os
from importlib.util import find_spec

from vlmprune.errors import VLMPruneError


def require_lmms_eval() -> None:
    if find_spec("lmms_eval") is None or find_spec("matplotlib") is None:
        raise VLMPruneError('evaluation needs the eval extra: in the checkout, run pip install ".[eval]"')
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` calls out even for a local file
