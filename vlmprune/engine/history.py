"""What a conversation has fed the model so far. It lives on the host, and travels with the cache."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from vlmprune.plan import Plan
from vlmprune.spans import SpanMap


@dataclass(frozen=True)
class Row:
    length: int = 0  # real tokens
    padding: tuple[int, ...] = ()  # columns
    text: tuple[int, ...] = ()  # positions of prompt text
    dropped: tuple[int, ...] = ()  # positions that the token stage removed
    budget: int | None = None
    layer_budgets: tuple[int, ...] = ()

    def cropped(self, columns: int) -> Row:
        padding = self.padding[: bisect_left(self.padding, columns)]
        length = columns - len(padding)
        return replace(self, length=length, padding=padding, text=self.text[: bisect_left(self.text, length)])


@dataclass
class History:
    plan: Plan
    rows: list[Row] = field(default_factory=list)
    columns: int = 0  # tokens seen, padding included
    evicted_at: int = 0  # `columns` when an entry was last evicted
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

    def is_after_cut(self, layer: int) -> bool:
        return self.plan.tokens is not None and layer >= self.plan.tokens.k

    def budgets(self, layer: int) -> list[int]:
        return [row.layer_budgets[layer] for row in self.rows]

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
