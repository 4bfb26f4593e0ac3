"""The patches that a packed encoder's layers run on, and the layers' arguments cut down to them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.devices import upload

BY_PATCH = ("position_embeddings", "position_ids")


class Rows:
    """Some of a tensor's rows. They are chosen on the host."""

    def __init__(self, kept: Tensor, device: torch.device) -> None:
        self.count, self.total = int(kept.sum()), len(kept)
        self._numbers = upload(kept.nonzero()[:, 0], device)
        self._sources = upload((kept.cumsum(dim=0) - 1).clamp_(min=0), device)

    def taken(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._numbers.to(values.device))

    def restored(self, values: Tensor) -> Tensor:
        """Every row again. Those that were left out repeat a neighbour, and mean nothing."""
        return values.index_select(0, self._sources.to(values.device))


class Survivors:
    def __init__(self, kept: Tensor, hidden: Tensor) -> None:
        """`hidden` is the first layer's input, and `kept` has an entry for each of its rows, on the CPU."""
        self.rows, self._shape = Rows(kept, hidden.device), hidden.shape[:-1]
        self._before = pad(kept.cumsum(dim=0), (1, 0))  # by slot: the survivors before it
        self._hidden = self._cut(hidden)
        # Layers share their arguments, so each is cut once. It is held so that its id stays its own.
        self._cuts: dict[int, tuple[Any, Any]] = {}

    def run(self, forward: Callable[..., Any], inputs: Mapping[str, Any]) -> Tensor:
        own = {name: self._once(self._cut, inputs[name]) for name in BY_PATCH if inputs.get(name) is not None}
        if (bounds := inputs.get("cu_seqlens")) is not None:
            own["cu_seqlens"], longest = self._once(self._bounds, bounds)
            own |= {} if inputs.get("max_seqlen") is None else {"max_seqlen": longest}
        if "attention_mask" in inputs:
            own["attention_mask"] = None  # the pass keeps the images apart
        self._hidden = forward(**{**inputs, **own, "hidden_states": self._hidden})
        return self.rows.restored(self._hidden.flatten(0, -2)).unflatten(0, self._shape)

    def _once(self, cut: Callable[[Any], Any], value: Any) -> Any:
        if id(value) not in self._cuts:
            self._cuts[id(value)] = value, cut(value)
        return self._cuts[id(value)][1]

    def _cut(self, value: Any) -> Any:
        """A batch of rows becomes one row."""
        if not isinstance(value, Tensor):
            return tuple(map(self._cut, value))
        if len(self._shape) == 2 and value.shape[:2] == self._shape:
            return self.rows.taken(value.flatten(0, 1))[None]
        return self.rows.taken(value)

    def _bounds(self, bounds: Tensor) -> tuple[Tensor, int]:
        """The new `cu_seqlens`, without the windows that lost everything, and the longest run."""
        own = self._before[bounds.cpu().long()].unique_consecutive()
        return upload(own, bounds.device, bounds.dtype), int(own.diff().max())
