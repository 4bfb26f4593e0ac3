"""The cache's layers that hold no keys: recurrent ones, and those that share an earlier layer's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.kv.layer import RESHAPED
from vlmprune.engine.kv.slots import Memo
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.kv.workspace import Workspace
from vlmprune.errors import UnsupportedError
from vlmprune.models.layers import LayerSpec

STATES = ("conv_states", "recurrent_states")


class KeylessLayer:
    """It holds the place of a layer that shares keys, and is the base of one that keeps a state."""

    keys = values = positions = None
    is_initialized, is_compileable, is_croppable, supports_early_init = True, False, True, False

    def __init__(self, state: BatchState, spec: LayerSpec) -> None:
        super().__init__()
        self.state, self.spec = state, spec

    def get_seq_length(self) -> int:
        return self.state.columns

    def get_max_length(self) -> int:
        return -1

    def _refuse_alone(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(RESHAPED)

    crop = reset = reorder_cache = batch_repeat_interleave = batch_select_indices = _refuse_alone

    def change_rows(self, change: Callable[[Tensor], Tensor], rows: list[int], memo: Memo) -> None:
        """It holds nothing."""


class RecurrentLayer(KeylessLayer, LinearAttentionLayer):
    """The model reads and writes its states as it does a stock layer's."""

    def change_rows(self, change: Callable[[Tensor], Tensor], rows: list[int], memo: Memo) -> None:
        self.__dict__.update(_changed(self.__dict__, change))

    @property
    def has_state(self) -> bool:
        return any(self.has_previous_state.values())

    def can_undo(self, tokens: int) -> bool:
        """A state cannot forget a token, so it must have been recorded before that came."""
        history = getattr(self, "recurrent_states_history", {})
        return bool(self.record_past and history) and all(len(x) >= tokens for x in history.values())

    def undo(self, tokens: int) -> None:
        if self.record_past and self.has_state:
            LinearAttentionLayer.crop(self, -tokens)

    def as_stock(self, change: Callable[[Tensor], Tensor]) -> LinearAttentionLayer:
        """A layer of its own, with these states so changed."""
        twin = LinearAttentionLayer()
        vars(twin).update(_changed(self.__dict__, change))
        del twin.state, twin.spec
        return twin

    def write_rows(self, rows: Tensor, part: LinearAttentionLayer, batch: int) -> None:
        """Take the states of these rows from `part`. A row that has seen nothing has zeros."""
        if not self.has_state:
            self.__dict__.update(_changed(vars(part), lambda x: x.new_zeros(batch, *x.shape[1:])))
        for name in STATES:
            own = getattr(self, name)
            for number, states in getattr(part, name).items():
                own[number] = own[number].index_copy(0, rows.to(states.device), states)


def _changed(attributes: dict[str, Any], change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """A stock layer's attributes, sharing nothing that a forward writes to. Only a count has no rows."""

    def changed(value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(value) if value.ndim else value.clone()
        if isinstance(value, dict):
            return {key: changed(x) for key, x in value.items()}
        return [changed(x) for x in value] if isinstance(value, list) else value

    return {name: changed(value) for name, value in attributes.items()}


def stock_cache(layers: dict[int, LinearAttentionLayer]) -> Cache:
    """One that holds only these layers, each at its index."""
    return Cache(layers=[layers.get(i, LinearAttentionLayer()) for i in range(max(layers, default=-1) + 1)])


class StaticStates:
    """The recurrent states in a workspace, as a stock cache, which the compiler can trace."""

    def __init__(self, layers: list[Any], workspace: Workspace) -> None:
        self.layers = {x.spec.index: x for x in layers if isinstance(x, RecurrentLayer)}
        twins = {index: layer.as_stock(lambda x: x) for index, layer in self.layers.items()}
        for index, twin in twins.items():
            for name, value in vars(twin).items():
                if isinstance(value, Tensor):
                    setattr(twin, name, workspace.holding((index, name), value))
            for name in STATES:
                held = {i: workspace.holding((index, name, i), x) for i, x in getattr(twin, name).items()}
                setattr(twin, name, held)
                setattr(self.layers[index], name, held)  # so that a reader sees each step
        self.cache, self.indices = stock_cache(twins), tuple(twins)

    def hand_to(self, layer: int, inputs: dict[str, Any]) -> None:
        if layer in self.indices:
            inputs[CACHE_KEYWORD] = self.cache

    def move_out(self) -> None:
        for index, layer in self.layers.items():
            layer.__dict__.update(_changed(vars(self.cache.layers[index]), torch.clone))
