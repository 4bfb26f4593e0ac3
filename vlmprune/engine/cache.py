"""The cache that a pruned model returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache as memoised
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from vlmprune.engine.compat import tokens_to_crop
from vlmprune.engine.history import History
from vlmprune.engine.layer import NEEDS_ITS_PLAN, PrunedLayer
from vlmprune.engine.sight import sliding_windows
from vlmprune.engine.slots import Slots
from vlmprune.errors import UnsupportedError
from vlmprune.plan import Plan
from vlmprune.report import Report


def check_cache(cache: Any, plan: Plan, layers: int) -> None:
    """Refuse a cache that `plan` cannot start or continue."""
    if isinstance(cache, PrunedCache):
        cache.check_idle()
        if cache.history.plan != plan:
            raise UnsupportedError(NEEDS_ITS_PLAN.format(plan=cache.history.plan, other=plan))
        if len(cache.layers) != layers:
            raise UnsupportedError(f"this cache has {len(cache.layers)} layers, and the model has {layers}")
    elif type(cache) is not DynamicCache or cache.offloading:
        kind = (
            f"offloaded {type(cache).__name__}"
            if getattr(cache, "offloading", False)
            else type(cache).__name__
        )
        raise UnsupportedError(
            f"entries cannot be removed from this {kind}: pass a DynamicCache, or no cache"
        )
    elif cache.get_seq_length():
        raise UnsupportedError(
            "this cache was filled by an unpruned model, so its image tokens are unknown: "
            "start again without it, or pass pruning=False"
        )


def history_of(cache: Any, plan: Plan, decoder: Any) -> History:
    """What a call continues from, once its cache, if it has one, is found fit."""
    if cache is not None:
        check_cache(cache, plan, len(decoder.layers))
    if isinstance(cache, PrunedCache):
        return cache.history
    return History(plan, sliding_windows(decoder.config), plan.cuts(len(decoder.layers)))


class PrunedCache(DynamicCache):
    """A transformers `Cache` whose layers may each hold different tokens."""

    layers: list[PrunedLayer]
    history: History
    is_busy: bool
    _report: Report | None

    @classmethod
    def adopt(cls, cache: DynamicCache, history: History) -> PrunedCache:
        """Convert an empty cache in place, as callers expect the object that they passed to be filled."""
        if not isinstance(cache, cls):
            cache.__class__ = cls
            cache.history = history
            cache.layers = [PrunedLayer(history, number) for number in range(len(history.windows))]
            cache.layer_class_to_replicate = cache.report = None
            cache.is_busy = False
        return cache

    @property
    def report(self) -> Report | None:
        self.history.settle()
        return self._report

    @report.setter
    def report(self, report: Report | None) -> None:
        self._report = report

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self.history.stride is not None and self.is_busy:
            return self.history.stride.step.update(key_states, value_states, layer_idx)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def check_idle(self) -> None:
        self.history.settle()
        if self.is_busy or self.history.stride is not None:
            raise UnsupportedError(
                "this cache is half written, by a call that failed or is still running: "
                "start again without it, and give each thread a fork() of its own"
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.is_busy = True
        yield
        self.is_busy = False  # not after an error, which leaves some layers a step ahead of the others

    def fork(self) -> PrunedCache:
        """An independent copy, to continue one prefix in several ways."""
        self.check_idle()
        twin = copy.copy(self)
        twin.history = replace(self.history, rows=list(self.history.rows))
        twin.layers = [copy.copy(layer) for layer in self.layers]
        for layer in twin.layers:
            layer.history = twin.history
        twin._change_rows(lambda tensor: tensor.detach().clone(), list(range(len(self.history.rows))))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> PrunedCache:
        return self.fork()

    def nbytes(self) -> int:
        """The storage behind keys, values and bookkeeping, which is more than a view shows."""
        tensors = [buffer for layer in self.layers for buffer in layer.buffers]
        for slots in {layer.slots for layer in self.layers if layer.slots is not None}:
            tensors += slots.tensors()
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    def trim(self) -> None:
        """Free the slots that are filler in every row, or that are past the end of a cropped history."""

        @memoised
        def packed(slots: Slots, given: tuple[int, ...]) -> tuple[Tensor, Slots] | None:
            limit = torch.tensor(given, device=slots.index.device)[:, None, None]
            gone = (slots.index < 0) | (slots.index >= limit)
            counts = tuple((~gone[:, 0]).sum(dim=1).tolist())
            if counts == slots.counts and max(counts) == slots.width:
                return None
            return slots.packed(gone.byte().argsort(dim=2, stable=True), counts)

        for layer in self.layers:
            layer.separate()
            given = tuple(self.history.tokens_given(layer.number))
            if layer.slots is not None and (kept := packed(layer.slots, given)):
                layer.take(*kept)

    def crop(self, tokens_to_remove: int) -> None:
        history = self.history
        history.settle()
        columns = history.columns - tokens_to_crop(int(tokens_to_remove), history.columns)
        if columns == history.columns:
            return
        if columns == 0:
            return self.reset()
        rows = [row.cropped(columns) for row in history.rows]
        cuts_an_image = any(row.gone and row.gone[-1] >= row.length for row in rows)
        if columns < max(history.evicted_at, history.slid_at) or cuts_an_image:
            raise UnsupportedError(
                f"this cache cannot be cropped to {columns} tokens, as entries were removed since: "
                "to return to a point, fork() the cache there"
            )
        history.rows, history.columns = rows, columns
        self.trim()

    def reset(self) -> None:
        """Become an empty stock cache, fit for any plan or none."""
        self.__dict__.clear()
        self.__class__ = DynamicCache
        DynamicCache.__init__(self)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.history.rows)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.history.settle()
        rows = torch.arange(len(self.history.rows))[torch.as_tensor(indices).cpu()]
        rows_on = memoised(rows.to)
        self._change_rows(lambda tensor: tensor.index_select(0, rows_on(tensor.device)), rows.tolist())
        if any(x.slots and max(x.slots.counts) < x.slots.width - x.has_spare for x in self.layers):
            self.trim()  # the fullest row has gone

    def _change_rows(self, change: Callable[[Tensor], Tensor], rows: list[int]) -> None:
        @memoised  # layers that shared their slots go on sharing them
        def changed(slots: Slots) -> Slots:
            return slots.map(change, tuple(slots.counts[row] for row in rows))

        self.history.rows = [self.history.rows[row] for row in rows]
        for layer in self.layers:
            layer.replace([change(buffer) for buffer in layer.buffers], layer.slots and changed(layer.slots))
