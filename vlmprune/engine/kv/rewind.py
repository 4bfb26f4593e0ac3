"""Taking drafted tokens back from recurrent layers, whose states cannot forget a token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.compat import RECURRENT_CACHE_KEYWORD
from vlmprune.engine.kv.keyless import RecurrentLayer, stock_cache
from vlmprune.models.layers import RECURRENCE


class Rewind:
    """Copies the states before a pass, so that only its accepted tokens can be run on them again."""

    def __init__(self, layers: Sequence[RecurrentLayer], decoder: Any, first: int, count: int) -> None:
        """The pass has `count` tokens in each row, from the offset `first`."""
        self.first, self.count, self.modules = first, count, decoder.layers
        self.layers = {layer.spec.index: (layer, layer.as_stock(torch.clone)) for layer in layers}
        self.inputs: dict[int, Tensor] = {}

    def enter_layer(self, layer: int, hidden: Tensor) -> None:
        if layer in self.layers:
            self.inputs[layer] = hidden

    @torch.no_grad()
    def to(self, offset: int) -> None:
        """Leave the states as they were before the token at this offset."""
        if (kept := offset - self.first) >= self.count:
            return
        for index, (layer, before) in self.layers.items():
            module, hidden = self.modules[index], self.inputs[index][:, :kept]
            arguments = {RECURRENT_CACHE_KEYWORD: stock_cache({index: before}), "attention_mask": None}
            module.get_submodule(RECURRENCE)(module.input_layernorm(hidden), **arguments)
            layer.write_rows(torch.arange(len(hidden)), before, len(hidden))
