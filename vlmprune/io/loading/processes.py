"""The process group that accelerate or torchrun has launched, if any."""

import os
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState

from vlmprune.errors import OptionError
from vlmprune.io.loading.devices import device_named, pick_device

PATIENCE = timedelta(days=7)  # processes meet only at the end, which one may reach hours before another


def join_processes(device_name: str) -> tuple[Any, torch.device]:
    """accelerate's state, and this process's device. The state is None for a lone process."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return None, pick_device(device_name)
    # Until accelerate has given this process its GPU, using one would take memory on the first.
    kind = device_named(device_name).type
    state = PartialState(cpu=kind == "cpu", timeout=PATIENCE)
    if state.device.type != kind:
        raise OptionError(f"device {device_name!r} cannot be used: this process was given {state.device}")
    return state, pick_device(str(state.device))
