"""Writing the plan beside the weights, in `save_pretrained` and `push_to_hub`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from vlmprune.engine.hf.wrapping import Attachment, Method, Wrapper
from vlmprune.errors import warn
from vlmprune.plan.plan import Plan
from vlmprune.plan.saved import PLAN_FILE, write_saved_plan


class Saving(Attachment):
    """On a pruned model, or on a PEFT adapter around one, which saves without calling the model."""

    def __init__(self, model: nn.Module, plan_of: Callable[[Any], Plan | None]) -> None:
        super().__init__()
        self.plan_of = plan_of
        for name, handler in (("save_pretrained", Saving._save), ("_upload_modified_files", Saving._upload)):
            if hasattr(type(model), name):
                self.wrap(model, name, handler)

    @staticmethod
    def on(model: nn.Module) -> "Saving | None":
        wrapper = vars(model).get("save_pretrained")
        return wrapper.owner if isinstance(wrapper, Wrapper) and isinstance(wrapper.owner, Saving) else None

    def _save(self, model: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
        result = original(**inputs)
        if inputs.get("is_main_process", True) and os.path.isdir(inputs["save_directory"]):
            self._write(model, inputs["save_directory"])
        return result

    def _upload(self, model: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
        """`save_pretrained(push_to_hub=True)` uploads before it returns."""
        self._write(model, inputs["working_dir"])
        return original(**inputs)

    def _write(self, model: nn.Module, folder: str | os.PathLike[str]) -> None:
        if (plan := self.plan_of(model)) is None:
            return
        if not (unnamed := plan.unnamed_methods()):
            write_saved_plan(folder, plan.to_config())
            return
        message = f"the weights were saved without their plan, as a file cannot name {', '.join(unnamed)}"
        if Path(folder, PLAN_FILE).exists():
            message += f"; the {PLAN_FILE} there is from before, and names another plan"
        warn(message)
