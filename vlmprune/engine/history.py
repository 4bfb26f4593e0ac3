"""What a conversation has fed the model so far. It lives on the host, and travels with the cache."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from vlmprune.plan import Plan
from vlmprune.spans import SpanMap

Counts = tuple[int, ...]  # by row


@dataclass(frozen=True)
class Row:
    length: int = 0  # real tokens
    padding: tuple[int, ...] = ()  # columns
    text: tuple[int, ...] = ()  # positions of prompt text
    dropped: tuple[tuple[int, ...], ...] = ()  # by cut: the positions that are gone after it
    shifts: tuple[tuple[int, int], ...] = ()  # from each position on, how far M-RoPE runs ahead of it
    budget: int | None = None
    layer_budgets: tuple[int, ...] = ()

    def gone_after(self, cuts: int) -> tuple[int, ...]:
        return self.dropped[cuts - 1] if cuts and self.dropped else ()

    @property
    def gone(self) -> tuple[int, ...]:
        return self.gone_after(len(self.dropped))

    def cropped(self, columns: int) -> Row:
        padding = self.padding[: bisect_left(self.padding, columns)]
        length = columns - len(padding)
        text, shifts = (
            self.text[: bisect_left(self.text, length)],
            tuple(x for x in self.shifts if x[0] < length),
        )
        return replace(self, length=length, padding=padding, text=text, shifts=shifts)


@dataclass
class History:
    plan: Plan
    windows: tuple[int | None, ...] = ()  # by layer, for those that slide
    cuts: tuple[int, ...] = ()  # the layers before which tokens go
    rows: list[Row] = field(default_factory=list)
    columns: int = 0  # tokens seen, padding included
    evicted_at: int = 0  # `columns` when an entry was last evicted
    slid_at: int = 0  # `columns` when one last left a sliding window
    warned: bool = False
    stride: Any = None  # while one lasts, only `columns` is kept up

    def settle(self) -> None:
        if self.stride is not None:
            self.stride.end()

    def lengthen(self, tokens: int) -> None:
        self.rows = [replace(row, length=row.length + tokens) for row in self.rows]

    @property
    def has_lost_tokens(self) -> bool:
        return self.evicted_at > 0 or any(row.gone for row in self.rows)

    def advance(self, spans: SpanMap) -> None:
        width = spans.real.shape[1]
        padded, prompted = not spans.real.all(), spans.prompt.any()
        for i, row in enumerate(self.rows):
            padding = ((~spans.real[i]).nonzero()[:, 0] + self.columns).tolist() if padded else []
            text = spans.positions[i][spans.prompt[i] & ~spans.image[i]].tolist() if prompted else []
            self.rows[i] = replace(
                row,
                length=row.length + width - len(padding),
                padding=row.padding + tuple(padding),
                text=row.text + tuple(text),
            )
        self.columns += width

    def record_dropped(self, spans: SpanMap, kept: Tensor, cut: int) -> None:
        for i, row in enumerate(self.rows):
            dropped = list(row.dropped or ((),) * len(self.cuts))
            dropped[cut] += tuple(spans.positions[i][spans.real[i] & ~kept[i]].tolist())
            self.rows[i] = replace(row, dropped=tuple(dropped))

    def record_shifts(self, spans: SpanMap, position_ids: Tensor) -> None:
        """`position_ids` is [axes, batch, columns]."""
        ahead = position_ids[-3:].amax(dim=0).cpu() - spans.positions
        for i, row in enumerate(self.rows):
            # Within an image the lead changes at every token, and a turn never ends there.
            settled = spans.real[i] & ~(spans.image[i] & torch.nn.functional.pad(spans.image[i, 1:], (0, 1)))
            pairs = zip(spans.positions[i, settled].tolist(), ahead[i, settled].tolist(), strict=True)
            changes = tuple(next(run) for _, run in groupby(pairs, lambda pair: pair[1]))
            self.rows[i] = replace(row, shifts=row.shifts + changes)

    def cuts_before(self, layer: int) -> int:
        return bisect_right(self.cuts, layer)

    def _missing(self, layer: int) -> list[tuple[int, ...]]:
        """By row: the positions that never reached this layer."""
        return [row.gone_after(self.cuts_before(layer)) for row in self.rows]

    def budgets(self, layer: int) -> list[int]:
        return [row.layer_budgets[layer] for row in self.rows]

    def shrink(self, layer: int, held: Counts, bounded: Counts, column: int) -> Counts:
        """The entries that a layer goes on with: `bounded`, or fewer if it slides. Any loss is noted."""
        window = self.windows[layer]
        counts = bounded if window is None else tuple(min(count, window - 1) for count in bounded)
        if bounded != held:
            self.evicted_at = column
        elif counts != held:
            self.slid_at = column
        return counts

    def oldest_visible(self, layer: int, positions: Tensor) -> Tensor:
        """In a sliding layer: the lowest index that queries at these positions, [batch, n], can see."""
        oldest = (positions - (self.windows[layer] or 0) + 1).clamp_(min=0)
        for i, gone in enumerate(self._missing(layer)):
            if gone:
                oldest[i] -= torch.searchsorted(torch.tensor(gone), oldest[i])
        return oldest

    def expired(self, layer: int, index: Tensor, lengths: Sequence[int]) -> Tensor | None:
        """The slots that no token after the first `lengths` will see, or None if there can be none."""
        if (window := self.windows[layer]) is None or max(lengths) < window:
            return None
        return index < self.oldest_visible(layer, torch.tensor(lengths)[:, None])[:, None].to(index.device)

    def tokens_given(self, layer: int) -> list[int]:
        """By row: the real tokens that reached this layer."""
        return [row.length - len(gone) for row, gone in zip(self.rows, self._missing(layer), strict=True)]

    def positions(self, layer: int, index: Tensor) -> Tensor:
        """Positions in the conversation, from numbers among the tokens that this layer was given."""
        positions = index.long()
        for i, gone in enumerate(self._missing(layer)):
            if gone:
                survivors_before = (torch.tensor(gone) - torch.arange(len(gone))).to(index.device)
                positions[i] += torch.searchsorted(survivors_before, positions[i], right=True)
        return positions
