"""The process group that accelerate or torchrun has launched, if any."""

import os
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState

from vlmprune.io.loading.devices import pick_device

PATIENCE = timedelta(days=7)  # processes meet only at the end, which one may reach hours before another


def join_processes(device_name: str) -> tuple[Any, torch.device]:
    """accelerate's state, and this process's device. The state is None for a lone process."""
    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return None, device
    state = PartialState(cpu=device.type == "cpu", timeout=PATIENCE)
    return state, state.device
