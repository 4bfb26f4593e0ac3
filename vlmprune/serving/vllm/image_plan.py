"""What the processor half tells the model half of each image. It is cached and sent with the pixels."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from safetensors.torch import load, save
from torch import Tensor

from vlmprune.models import Family
from vlmprune.plan.plan import Plan, plan_for_call

FIELD = "vlmprune_image_plan"


@dataclass(frozen=True)
class ImagePlan:
    plan: Plan
    rows: dict[str, int | None]  # by input: its rows in a batch of images; None for one that is stacked
    ids: Tensor  # what stands for the image in a stock prompt
    decided: Tensor | None  # what the vision method leaves out
    # [3, shortened ids + 1]: each one's position from the image's start, and then the next token's.
    # A survivor's is not known yet, and is added when the decoder runs.
    positions: Tensor
    is_dummy: bool = False  # whether vLLM made the image up, to profile memory

    def packed(self) -> Tensor:
        plan = {name: x for name, x in self.plan.to_config().items() if name != "version"}
        values = {"plan": plan if self.plan.methods else None, "rows": self.rows, "is_dummy": self.is_dummy}
        text = json.dumps(values).encode()
        tensors = {"text": _as_tensor(text), "ids": self.ids, "positions": self.positions.contiguous()}
        return _as_tensor(save(tensors | ({} if self.decided is None else {"decided": self.decided})))

    @classmethod
    def unpacked(cls, packed: Tensor) -> Self:
        tensors = load(packed.numpy().tobytes())
        text = json.loads(tensors["text"].numpy().tobytes())
        plan = Plan() if text["plan"] is None else plan_for_call(text["plan"])
        ids, decided, positions = tensors["ids"], tensors.get("decided"), tensors["positions"]
        return cls(plan, text["rows"], ids, decided, positions, text["is_dummy"])


def batch_of_one(family: Family, item: Mapping[str, Any]) -> dict[str, Tensor]:
    """One image's inputs, from vLLM's shapes to transformers'. Packed patches have no batch axis."""
    packed = () if family.encodes_tiles else family.image_inputs[:1]
    return {x: item[x] if x in packed else item[x][None] for x in family.image_inputs if x in item}


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
