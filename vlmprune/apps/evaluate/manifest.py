"""The entry point that lmms-eval loads at every start, so it imports nothing heavy."""

from typing import Any


def manifest() -> Any:
    from lmms_eval.models.registry_v2 import ModelManifest

    # A "simple" model, as lmms-eval refuses to give a "chat" one any log-likelihood task.
    return ModelManifest(model_id="vlmprune", simple_class_path="vlmprune.apps.evaluate.plugin.VLMPrune")
