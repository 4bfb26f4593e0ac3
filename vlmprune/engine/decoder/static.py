"""Static decode: steps on a full cache, where no shape changes, so that `torch.compile` makes one graph."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from vlmprune.engine.decoder.base import Backend, Stock, stock_inputs
from vlmprune.engine.decoder.masks import MaskFormat, mask_format, step_mask
from vlmprune.engine.kv.evictor import Evictor
from vlmprune.engine.kv.group import StaticGroup, group_layers
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.scores import attend_once, is_plain_float, step_logits, step_probabilities
from vlmprune.errors import UnsupportedError


class StaticDecode:
    """When compiled, it stands in for the cache as well."""

    def __init__(self, layers: list[PrunedLayer], backend: str, like: Tensor) -> None:
        state, form = layers[0].state, mask_format(backend)
        assert state.plan.bound is not None
        self.evictor, self.backend = Evictor(state.plan.bound, False, state.budgets(0)[0]), backend
        self.groups = [StaticGroup(group) for group in group_layers(layers)]
        self.masks = [
            None if x.padding is None else step_mask(~x.padding[:, 0], form, like) for x in self.groups
        ]
        self.places = [(number, i) for number, group in enumerate(self.groups) for i in range(group.depth)]
        self.free = self._free_slots()
        self.probabilities: list[list[Tensor]] = []  # by group and layer
        self.is_marked = False

    def _free_slots(self) -> list[Tensor]:
        """By layer. They are views, which follow the groups' own."""
        return [slot for group in self.groups for slot in group.by_layer(group.free)]

    def step(self, stock: Stock, inputs: dict[str, Any]) -> Any:
        self.probabilities = [[] for _ in self.groups]
        for group in self.groups:
            group.admit_next()
        output = stock(**inputs)
        self.evictor.evict_one(
            self.groups, [torch.cat(x, dim=1).mean(dim=2) for x in self.probabilities if x]
        )
        self.probabilities = []
        return output

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        return hidden

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        number, member = self.places[layer]
        return self.groups[number].write(member, self.free[layer], key, value)

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        number = self.places[module.layer_idx][0]
        if self.evictor.needs_attention:
            probabilities = step_probabilities(step_logits(query, key, scale), self.groups[number].padding)
            self.probabilities[number].append(probabilities)
            if is_plain_float(query):  # on a GPU the backend's kernel is faster than reusing them
                return (probabilities @ value).view(len(query), 1, -1, value.shape[3]), None
        if self.backend == "sdpa":
            return attend_once(query, key, value, self.masks[number], scale), None
        return backend(self.backend)(query, key, value, self.masks[number])

    def flush(self) -> None:
        for group in self.groups:
            group.flush()

    def step_compiled(self, compiled: Callable[..., Tensor], stock: Stock, inputs: Mapping[str, Any]) -> Any:
        for group, mask in zip(self.groups, self.masks, strict=True) if not self.is_marked else ():
            state = [*group.slots.tensors(), group.free, group.tokens_seen, group.padding, mask]
            for tensor in (*state, *(x for pair in group.buffers for x in pair)):
                if tensor is not None:
                    torch._dynamo.mark_static_address(tensor, guard=False)  # CUDA graphs write only to these
        self.is_marked = True
        positions = inputs["position_ids"].clone(memory_format=torch.contiguous_format)
        hidden = compiled(self, stock, {"position_ids": positions, "inputs_embeds": inputs["inputs_embeds"]})
        return BaseModelOutputWithPast(last_hidden_state=hidden.clone())  # a CUDA graph reuses its output


def _whole_step(loop: StaticDecode, stock: Stock, inputs: dict[str, Any]) -> Tensor:
    loop.free = loop._free_slots()  # a graph's inputs must not be views of one another
    hidden: Tensor = loop.step(stock, stock_inputs(inputs, loop, loop)).last_hidden_state
    loop.free = []
    return hidden


def compiled_step(config: Any, state: BatchState, backend: str) -> Callable[..., Tensor]:
    """`config` is transformers' `CompileConfig`."""
    plan = state.plan
    obstacles = {
        'a cache method with decode="bounded"': not plan.evicts_while_decoding,
        "original positions": plan.renumbers,
        "a model with no sliding window": any(layer.slides for layer in state.layers),
        "SDPA or eager attention": mask_format(backend) is MaskFormat.PADDING_ONLY,
    }
    if needed := next((name for name, lacks in obstacles.items() if lacks), None):
        raise UnsupportedError(f"compile_config needs steps of one fixed shape, and so {needed}")
    return torch.compile(_whole_step, **{name: getattr(config, name) for name in config.to_dict()})
