"""What a conversation has fed the model so far. It lives on the host, and travels with the cache."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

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
    dropped: tuple[int, ...] = ()  # positions that the token stage removed
    shifts: tuple[tuple[int, int], ...] = ()  # from each position on, how far M-RoPE runs ahead of it
    budget: int | None = None
    layer_budgets: tuple[int, ...] = ()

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
    rows: list[Row] = field(default_factory=list)
    columns: int = 0  # tokens seen, padding included
    evicted_at: int = 0  # `columns` when an entry was last evicted
    slid_at: int = 0  # `columns` when one last left a sliding window
    warned: bool = False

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

    def record_dropped(self, spans: SpanMap, kept: Tensor) -> None:
        for i, row in enumerate(self.rows):
            dropped = spans.positions[i][spans.real[i] & ~kept[i]].tolist()
            self.rows[i] = replace(row, dropped=row.dropped + tuple(dropped))

    def record_shifts(self, spans: SpanMap, position_ids: Tensor) -> None:
        """`position_ids` is [axes, batch, columns]."""
        ahead = position_ids[-3:].amax(dim=0).cpu() - spans.positions
        for i, row in enumerate(self.rows):
            # Within an image the lead changes at every token, and a turn never ends there.
            settled = spans.real[i] & ~(spans.image[i] & torch.nn.functional.pad(spans.image[i, 1:], (0, 1)))
            pairs = zip(spans.positions[i, settled].tolist(), ahead[i, settled].tolist(), strict=True)
            changes = tuple(next(run) for _, run in groupby(pairs, lambda pair: pair[1]))
            self.rows[i] = replace(row, shifts=row.shifts + changes)

    def is_after_cut(self, layer: int) -> bool:
        return self.plan.tokens is not None and layer >= self.plan.tokens.k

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
        for i, row in enumerate(self.rows if self.is_after_cut(layer) else []):
            oldest[i] -= torch.searchsorted(torch.tensor(row.dropped, dtype=torch.long), oldest[i])
        return oldest

    def expired(self, layer: int, index: Tensor, lengths: Sequence[int]) -> Tensor | None:
        """The slots that no token after the first `lengths` will see, or None if there can be none."""
        if (window := self.windows[layer]) is None or max(lengths) < window:
            return None
        return index < self.oldest_visible(layer, torch.tensor(lengths)[:, None])[:, None].to(index.device)

    def tokens_given(self, layer: int) -> list[int]:
        """By row: the real tokens that reached this layer."""
        after_cut = self.is_after_cut(layer)
        return [row.length - (len(row.dropped) if after_cut else 0) for row in self.rows]

    def positions(self, layer: int, index: Tensor) -> Tensor:
        """Positions in the conversation, from numbers among the tokens that this layer was given."""
        positions = index.long()
        for i, row in enumerate(self.rows if self.is_after_cut(layer) else []):
            survivors_before = torch.tensor(row.dropped, dtype=torch.long) - torch.arange(len(row.dropped))
            positions[i] += torch.searchsorted(survivors_before.to(index.device), positions[i], right=True)
        return positions
