"""Static decode: steps on a full, bounded cache, in which no shape changes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.engine.attention.blocks import product
from vlmprune.engine.attention.masks import MaskFormat, additive, mask_format
from vlmprune.engine.attention.scores import attend_once, grouped, is_plain_float, step_probabilities
from vlmprune.engine.attention.sdpa import MASK_ALIGNMENT
from vlmprune.engine.kv.bank import Bank, banks_of
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.kv.evictor import Evictor
from vlmprune.engine.kv.keyless import StaticStates
from vlmprune.engine.kv.workspace import Workspace
from vlmprune.engine.passes import Backend, Stock


class StaticDecode:
    """When compiled, it stands in for the cache as well."""

    has_capacity = True

    def __init__(self, cache: PrunedCache, backend: str, like: Tensor, decoder: Any = None) -> None:
        """With a `decoder`, the cache moves into that one's workspace, to be compiled."""
        state = cache.state
        assert state.plan.bound is not None
        self.evictor, self.backend = Evictor(state.plan.bound, False, state.budgets(0)[0]), backend
        self.workspace = None if decoder is None else Workspace.borrow(decoder, self)
        self.states = None if self.workspace is None else StaticStates(cache.layers, self.workspace)
        self.banks = banks_of(cache.kv_layers, self.workspace)
        members = [(number, i) for number, bank in enumerate(self.banks) for i in range(bank.depth)]
        own = {self.banks[n].layers[i].spec.index: (n, i, place) for place, (n, i) in enumerate(members)}
        # By layer that attends: the bank of its keys, their place in it, and their place in all banks.
        self.places = {x.index: own[x.source] for x in state.layers if x.source is not None}
        self.has_keys = [x.has_keys for x in state.layers]
        self.form, self.dtype = mask_format(backend), like.dtype
        self.scale, self.is_reused = 1.0, False  # known once a layer has attended
        # By place. They follow the banks' tensors, or are made at each step if they cannot.
        self.free: list[Tensor] = []
        self.masks: list[Tensor | None] = []
        self.hidden: list[Tensor | None] = []  # by bank
        self.scored: list[list[Tensor]] = []  # by bank and layer: logits, or on a CPU probabilities

    def step(self, stock: Stock, inputs: dict[str, Any]) -> Any:
        for bank in self.banks:
            bank.admit_next()
        if not self.free or any(bank.positions is not None for bank in self.banks):
            self.free = [slot for bank in self.banks for slot in bank.free_by_layer()]
            self.hidden = [bank.hidden() for bank in self.banks]
            self.masks = [
                x for bank, own in zip(self.banks, self.hidden, strict=True) for x in self._masks(bank, own)
            ]
        self.scored = [[] for _ in self.banks]
        output = stock(**inputs)
        self.evictor.evict_one(self.banks, [self._mass(number) for number, x in enumerate(self.scored) if x])
        self.scored = []
        if self.workspace is not None:  # a graph's inputs must not be views of one another
            self.free, self.hidden, self.masks = [], [], []
        return output

    def _masks(self, bank: Bank, hidden: Tensor | None) -> list[Tensor | None]:
        """By layer, [batch, kv_heads, 1, slots]. They are additive, or SDPA would convert each itself."""
        if hidden is None:
            return [None] * bank.depth
        if self.workspace is None:  # CUDA's kernel would copy a mask whose rows are not aligned
            hidden = pad(hidden, (0, -hidden.shape[2] % MASK_ALIGNMENT))
        layers = additive(~hidden[:, :, None], self.dtype).chunk(bank.depth, dim=1)
        return [mask[..., : keys.shape[2]] for mask, (keys, _) in zip(layers, bank.buffers, strict=True)]

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        if self.states is not None:
            self.states.hand_to(layer, inputs)
        return hidden

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        number, member, place = self.places[layer]
        return self.banks[number].write(member, self.free[place], key, value)

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        number, member, place = self.places[module.layer_idx]
        mask = self.masks[place]
        if self.evictor.needs_attention and self.has_keys[module.layer_idx]:
            logits, self.is_reused = product(grouped(query, key), key.mT), is_plain_float(query)
            if self.is_reused:  # on a GPU the backend's kernel is faster than using them again
                hidden = self.hidden[number]
                own = (
                    None
                    if hidden is None
                    else hidden.narrow(1, member * key.shape[1], key.shape[1])[..., : key.shape[2]]
                )
                self.scored[number].append(probabilities := step_probabilities(logits.mul_(scale), own))
                return (probabilities @ value).view(len(query), 1, -1, value.shape[3]), None
            self.scored[number].append(logits)
            self.scale = scale
        mask = mask if mask is None else mask.to(query.dtype)
        if self.backend == "sdpa" or (mask is not None and self.form is not MaskFormat.ADDITIVE):
            return attend_once(query, key, value, mask, scale), None  # FlashAttention takes no such mask
        if mask is not None:  # only a window makes it differ from head to head
            slides = self.banks[number].positions is not None
            mask = mask.repeat_interleave(query.shape[1] // key.shape[1], dim=1) if slides else mask[:, :1]
        return backend(self.backend)(query, key, value, mask)

    def _mass(self, number: int) -> Tensor:
        width = self.banks[number].index.shape[2]
        parts = [x if x.shape[3] == width else pad(x, (0, width - x.shape[3])) for x in self.scored[number]]
        joined = torch.cat(parts, dim=1)
        if not self.is_reused:
            joined = step_probabilities(joined.mul_(self.scale), self.hidden[number])
        return joined.mean(dim=2)

    def end_step(self) -> None:
        """After a compiled step. The layers' buffers are the banks', so they are up to date."""
        self.evictor.refuse_nan()

    def flush(self) -> None:
        for bank in self.banks:
            bank.flush()
        if self.workspace is not None and self.states is not None:
            self.states.move_out()
            self.workspace.give_back()
