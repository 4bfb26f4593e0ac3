"""The cache that a pruned model returns."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache as memoised
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from vlmprune.engine.compat import tokens_to_crop
from vlmprune.engine.kv.bounded import BoundedLayer
from vlmprune.engine.kv.growing import GrowingLayer
from vlmprune.engine.kv.keyless import KeylessLayer, RecurrentLayer
from vlmprune.engine.kv.layer import NEEDS_ITS_PLAN, PrunedLayer
from vlmprune.engine.kv.quantised import QuantisedLayer
from vlmprune.engine.kv.sliding import SlidingLayer
from vlmprune.engine.kv.slots import Memo
from vlmprune.engine.kv.state import BatchState
from vlmprune.errors import UnsupportedError, warn
from vlmprune.methods.cache.base import ALL_QUERIES
from vlmprune.models.layers import LayerSpec, describe_layers, recurrent_states
from vlmprune.plan.plan import Plan
from vlmprune.report import Report


class Writer(Protocol):
    """The pass that is running. It knows which tokens new keys belong to."""

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]: ...


def state_of(cache: Any, plan: Plan, decoder: Any) -> BatchState:
    """The state that a forward continues from. A cache that `plan` cannot start or continue is refused."""
    depth = len(decoder.layers)
    if isinstance(cache, PrunedCache):
        cache.check_idle()
        if cache.state.plan != plan:
            raise UnsupportedError(NEEDS_ITS_PLAN.format(plan=cache.state.plan, other=plan))
        if len(cache.layers) != depth:
            raise UnsupportedError(f"this cache has {len(cache.layers)} layers, and the model has {depth}")
        return cache.state
    if cache is not None and (type(cache) is not DynamicCache or cache.offloading):
        kind = "offloaded " * getattr(cache, "offloading", False) + type(cache).__name__
        raise UnsupportedError(
            f"entries cannot be removed from this {kind}: pass a DynamicCache, or no cache"
        )
    if cache is not None and cache.get_seq_length():
        raise UnsupportedError(
            "this cache was filled by an unpruned model or by prefix tuning, so its tokens are unknown: "
            "start again without it, or pass pruning=False"
        )
    return BatchState.of(plan, describe_layers(decoder))


def _layer_for(state: BatchState, spec: LayerSpec) -> Any:
    if not spec.has_keys:
        return (RecurrentLayer if spec.is_recurrent else KeylessLayer)(state, spec)
    if state.plan.evicts_while_decoding:
        return BoundedLayer(state, spec)
    if spec.slides:
        return SlidingLayer(state, spec)
    return (GrowingLayer if state.plan.quantiser is None else QuantisedLayer)(state, spec)


class PrunedCache(DynamicCache):
    """A transformers `Cache` whose layers may each hold different tokens."""

    layers: list[Any]  # a `PrunedLayer` or a `KeylessLayer` for each of the decoder's
    state: BatchState
    writer: Writer | None = None
    step: Any = None  # the `DecodeStep`, between two flushes
    last_report: Report | None = None  # as of the last flush
    history: tuple[Any, ...] = ()  # what each row was built from; see engine/hf/history.py
    _is_writing = False
    _thread = 0  # the one that wrote last
    # The column at which the report's prompt began, and the report's notes if an entry is evicted after it.
    _if_evicted: tuple[int, tuple[str, ...]] = (0, ())

    @classmethod
    def adopt(cls, cache: DynamicCache, state: BatchState, records_past: bool) -> PrunedCache:
        """Convert an empty cache in place, as callers expect the object that they passed to be filled."""
        if not isinstance(cache, cls):
            records_past = records_past or any(getattr(layer, "record_past", False) for layer in cache.layers)
            drafts = max((getattr(x, "recurrent_states_to_keep", 0) for x in cache.layers), default=0)
            cache.__class__, cache.state, cache.layer_class_to_replicate = cls, state, None
            cache.layers = [_layer_for(state, spec) for spec in state.layers]
            if records_past:
                cache.activate_past_recording(**({"recurrent_states_to_keep": drafts} if drafts else {}))
        return cache

    @property
    def kv_layers(self) -> list[PrunedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PrunedLayer)]

    @property
    def recurrent_layers(self) -> list[RecurrentLayer]:
        return [layer for layer in self.layers if isinstance(layer, RecurrentLayer)]

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Only an unpruned decoder asks. It must be stopped before it writes to a recurrent state."""
        if self.recurrent_layers:
            raise UnsupportedError(NEEDS_ITS_PLAN.format(plan=self.state.plan, other="an unpruned model"))
        return self.state.columns + query_length, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self.writer is None:
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        return self.writer.update(key_states, value_states, layer_idx)

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._is_writing, self._thread = True, threading.get_ident()
        try:
            yield
        finally:
            self.writer = None
        self._is_writing = False  # not after an error, which leaves some layers a step ahead of the others

    def advance(self, flushes: bool) -> None:
        """Count one more of the tokens that the decode step has written to each row."""
        self.state.columns += 1
        self.state.unflushed += 1
        if flushes or self.state.unflushed >= self.step.most_steps:
            self.flush()

    def flush(self) -> None:
        """Do the bookkeeping of the decode steps, unless one is running or they are another thread's."""
        if self.step is not None and not self._is_writing and self._thread == threading.get_ident():
            self.step.flush()
            self.step, self.state.unflushed = None, 0
            self.refresh_report()

    def end_generation(self) -> None:
        """Flush, and free the memory that only further steps would use."""
        self.flush()
        if self.step is None and not self._is_writing and self.last_report is not None:
            for layer in self.kv_layers:
                layer.free_spare_memory()
            self.refresh_report()

    def check_idle(self) -> None:
        self.flush()
        if self._is_writing or self.step is not None:
            raise UnsupportedError(
                "this cache is half written, by a call that failed or is still running: "
                "start again without it, and give each thread a fork() of its own"
            )
        for layer in self.layers:
            if getattr(layer, "state", None) is not self.state:
                self._relink(layer)

    def _relink(self, layer: Any) -> None:
        """A layer that the caller has replaced by a copy comes with a copy of the state."""
        if (
            not isinstance(layer, PrunedLayer | KeylessLayer)
            or replace(layer.state, is_watched=self.state.is_watched) != self.state
        ):
            raise UnsupportedError(
                "a layer of this cache was replaced by one that holds other tokens: use fork()"
            )
        layer.state = self.state

    @property
    def report(self) -> Report | None:
        self.state.is_watched = True
        return self.last_report if self.step is None else self._measured()

    def begin_report(self, report: Report, column: int, notes_if_evicted: tuple[str, ...]) -> None:
        self.last_report, self._if_evicted = report, (column, notes_if_evicted)

    def refresh_report(self) -> None:
        self.last_report = self._measured()

    def _measured(self) -> Report:
        assert self.last_report is not None
        report, (column, notes) = self.last_report, self._if_evicted
        if self.state.evicted_at > column:
            report = replace(report, reason=None, notes=notes)
        entries, stock_bytes = [0] * len(self.layers), sum(x.nbytes for x in recurrent_states(self))
        for layer in self.kv_layers:
            entries[layer.spec.index] = layer.entries
            by_slot = sum(len(x) * x.shape[1] * x.shape[3] * x.element_size() for x in layer.buffers)
            stock_bytes += by_slot * layer.spec.retained(self.state.columns)
        return replace(
            report, cache_entries=tuple(entries), cache_bytes=self.nbytes(), stock_cache_bytes=stock_bytes
        )

    def nbytes(self) -> int:
        """The storage behind keys, values, states and bookkeeping, which is more than a view shows."""
        layers = self.kv_layers
        tensors = [x for layer in layers for x in layer.tensors()] + recurrent_states(self)
        tensors += [x for slots in {layer.slots for layer in layers} for x in slots.tensors()]
        storages = {id(x): x for x in map(Tensor.untyped_storage, tensors)}  # layers may share one
        return sum(storage.nbytes() for storage in storages.values())

    def fork(self) -> PrunedCache:
        """An independent copy, to continue one prefix in several ways."""
        self.check_idle()
        twin = copy.copy(self)
        twin.state, twin.layers = replace(self.state), [copy.copy(layer) for layer in self.layers]
        for layer in twin.layers:
            layer.state = twin.state
        twin._change_rows(lambda tensor: tensor.detach().clone(), list(range(len(self.state.rows))))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> PrunedCache:
        return self.fork()

    def trim(self, was_cropped: bool = False) -> None:
        memo: Memo = {}
        for layer in self.kv_layers:
            layer.trim(memo, was_cropped)

    def crop(self, tokens_to_remove: int) -> None:
        self.flush()
        state, memo = self.state, Memo()
        columns = state.columns - tokens_to_crop(int(tokens_to_remove), state.columns)
        if columns == 0:
            return self.reset()
        if removed := state.columns - columns:
            self.check_idle()
            rows = tuple(row.cropped(columns) for row in state.rows)
            self._check_crop(columns, [columns - len(row.padding) for row in rows])
            state.rows, state.columns = rows, columns
            self.trim(was_cropped=True)
        for layer in self.kv_layers:
            layer.end_crop(memo)
        for recurrent in self.recurrent_layers:
            recurrent.undo(removed)

    def _check_crop(self, columns: int, lengths: list[int]) -> None:
        state, method, bound = self.state, self.state.plan.tokens, self.state.plan.bound
        rows = list(zip(state.rows, lengths, strict=True))
        cause = (
            "that is inside a pruned image" if any(row.splits_a_pruned_image(n) for row, n in rows) else None
        )
        if columns < max(state.evicted_at, state.slid_at):
            cause = "entries were removed since"
        if not all(layer.can_undo(state.columns - columns) for layer in self.recurrent_layers):
            cause = "a recurrent state cannot forget the later ones"
        if cause:
            raise UnsupportedError(
                f"this cache cannot be cropped to {columns} tokens, as {cause}: "
                "to return to a point, fork() the cache there"
            )
        accumulates = bound and bound.scored and bound.observation_window(0, is_prompt=True) == ALL_QUERIES
        if method is not None and any(row.was_decided_after(n) for row, n in rows):
            effect = f"helped {method.name} choose which image tokens to keep, and that choice stays"
        elif accumulates and (
            not self.is_croppable or any(row.text and row.text[-1] >= n for row, n in rows)
        ):
            effect = "have added their attention to the scores that decide what is evicted, and those stay"
        else:
            return
        advice = "to ask something else, start again, or give each question a fork() of an image_prefix()"
        warn(f"the cropped tokens {effect}: {advice}")

    def stop_recording_past(self) -> None:
        for layer in () if self._is_writing else self.layers:
            if isinstance(layer, RecurrentLayer):
                layer.undo(0)  # which frees what it has recorded
            layer.record_past = False

    def reset(self) -> None:
        """Become an empty stock cache, fit for any plan or none."""
        recurs = [layer.spec.is_recurrent for layer in self.layers if not layer.spec.shares_keys]
        self.__dict__.clear()
        self.__class__ = DynamicCache
        DynamicCache.__init__(self)
        if any(recurs):  # the layers that it would add as they are needed all hold keys
            self.layers = [LinearAttentionLayer() if x else DynamicLayer() for x in recurs]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.state.rows)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.check_idle()
        rows = torch.arange(len(self.state.rows))[torch.as_tensor(indices).cpu()]
        rows_on = memoised(rows.to)
        self._change_rows(lambda tensor: tensor.index_select(0, rows_on(tensor.device)), rows.tolist())
        if any(max(x.slots.counts) < x.slots.width for x in self.kv_layers):
            self.trim()  # the fullest row has gone

    def _change_rows(self, change: Callable[[Tensor], Tensor], rows: list[int]) -> None:
        memo: Memo = {}
        self.state.rows = tuple(self.state.rows[row] for row in rows)
        self.history = tuple(change(x) if isinstance(x, Tensor) else x[rows] for x in self.history)
        for layer in self.layers:
            layer.change_rows(change, rows, memo)
