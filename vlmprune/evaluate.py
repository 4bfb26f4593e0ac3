"""Accuracy, through lmms-eval. Needs the `eval` extra, which is imported only once it is used."""

from vlmprune.apps.evaluate.extra import require_lmms_eval
from vlmprune.apps.evaluate.loaded import evaluate_model

__all__ = ["evaluate_model"]


def __getattr__(name: str) -> object:
    if name == "LocalTask":  # what a task's YAML file names as its class
        require_lmms_eval()
        from vlmprune.apps.evaluate.tasks.local import LocalTask

        return LocalTask
    raise AttributeError(f"module 'vlmprune.evaluate' has no attribute {name!r}")
