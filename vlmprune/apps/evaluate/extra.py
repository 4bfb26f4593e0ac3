"""Importing lmms-eval, which would otherwise silence every warning in the process."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vlmprune.errors import VLMPruneError, VLMPruneWarning


def require_lmms_eval() -> None:
    if find_spec("lmms_eval") is None or find_spec("matplotlib") is None:
        raise VLMPruneError('evaluation needs the eval extra: in the checkout, run pip install ".[eval]"')
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` calls out even for a local file
    with warnings.catch_warnings():
        import_module("lmms_eval.utils")


@contextmanager
def failing_the_run() -> Iterator[None]:
    """lmms-eval's command logs any exception and then exits with 0. It cannot catch an exit.

    An exception in this block becomes an exit. So does any later one, at the moment when it is logged.
    """
    if not any(frame.f_code.co_name == "cli_evaluate" for frame, _ in traceback.walk_stack(sys._getframe())):
        yield
        return
    from loguru import logger

    logger.add(lambda _: sys.exit(1), level="ERROR", filter=lambda x: x["function"] == "cli_evaluate")
    try:
        yield
    except Exception as error:
        if not isinstance(error, VLMPruneError):
            traceback.print_exc()
        raise SystemExit(f"vlmprune: error: {error}") from error


@contextmanager
def showing_our_warnings() -> Iterator[None]:
    """For when lmms-eval was imported first. Only its filter that ignores everything is set aside."""
    with warnings.catch_warnings():
        filters: list[Any] = list(warnings.filters)
        if (blanket := ("ignore", None, Warning, None, 0)) in filters:
            named = [
                x
                for x in filters
                if x != blanket and x[1] is None and x[3] is None and x[2] is VLMPruneWarning
            ]
            warnings.simplefilter(named[0][0] if named else "default", VLMPruneWarning)
        yield
