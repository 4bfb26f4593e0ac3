"""Loading a model by name, for the front ends."""

from vlmprune.io.loading.checkpoint import Checkpoint
from vlmprune.io.loading.devices import pick_device, pick_dtype

__all__ = ["Checkpoint", "pick_device", "pick_dtype"]
