"""What a conversation has fed the model so far. It lives on the host, and travels with the cache."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.kv.slots import Counts
from vlmprune.errors import OptionError
from vlmprune.models.layers import LayerSpec
from vlmprune.plan.cuts import PlacedCut, place_cuts
from vlmprune.plan.plan import Plan
from vlmprune.spans import SpanMap


class Turn(NamedTuple):
    """A prompt from which image tokens were dropped. Its ranges are of positions."""

    images: tuple[range, ...]
    decided_by: int  # the end of the tokens that the choice depended on


@dataclass(frozen=True)
class SequenceState:
    padding: tuple[int, ...] = ()  # columns
    text: tuple[int, ...] = ()  # positions of prompt text
    dropped: tuple[tuple[int, ...], ...] = ()  # by cut: the positions that are gone after it
    turns: tuple[Turn, ...] = ()
    rope_deltas: tuple[tuple[int, int], ...] = ()  # from each position on, how far M-RoPE runs ahead of it
    budget: int | None = None
    layer_budgets: tuple[int, ...] = ()  # of the layers with keys

    def gone_after(self, cuts: int) -> tuple[int, ...]:
        return self.dropped[cuts - 1] if cuts and self.dropped else ()

    @property
    def gone(self) -> tuple[int, ...]:
        return self.gone_after(len(self.dropped))

    def cropped(self, columns: int) -> SequenceState:
        padding = self.padding[: bisect_left(self.padding, columns)]
        length = columns - len(padding)
        return replace(
            self,
            padding=padding,
            text=self.text[: bisect_left(self.text, length)],
            dropped=tuple(gone[: bisect_left(gone, length)] for gone in self.dropped),
            turns=tuple(
                Turn(tuple(x for x in turn.images if x.start < length), min(turn.decided_by, length))
                for turn in self.turns
                if turn.images[0].start < length
            ),
            rope_deltas=tuple(x for x in self.rope_deltas if x[0] < length),
        )

    def splits_a_pruned_image(self, length: int) -> bool:
        images = [x for turn in self.turns for x in turn.images if x.start < length < x.stop]
        return any(length <= position < x.stop for x in images for position in self.gone)

    def was_decided_after(self, length: int) -> bool:
        """Whether later tokens helped to choose which of the first `length` were dropped."""
        return any(turn.images[0].start < length < turn.decided_by for turn in self.turns)


@dataclass
class BatchState:
    plan: Plan
    layers: tuple[LayerSpec, ...]
    cuts: tuple[int, ...]  # the layers before which tokens are dropped
    own_cuts: tuple[PlacedCut, ...]  # the token method's
    rows: tuple[SequenceState, ...] = ()
    columns: int = 0  # tokens seen, padding included
    evicted_at: int = 0  # `columns` when an entry was last evicted
    slid_at: int = 0  # `columns` when one last left a sliding window
    unflushed: int = 0  # tokens that decode steps have added to each row since the last flush
    is_watched: bool = False  # whether the caller reads the cache between steps
    warned: frozenset[str] = frozenset()  # what this conversation has been warned of

    @classmethod
    def of(cls, plan: Plan, layers: tuple[LayerSpec, ...]) -> BatchState:
        own = place_cuts(plan.tokens, layers)
        # The tokens that the vision stage leaves out go before the first layer.
        state = cls(
            plan, layers, tuple(sorted({x.layer for x in own} | ({0} if plan.vision else set()))), own
        )
        if plan.renumbers and (late := state.cut_after_source()):
            raise OptionError(
                f"positions=compact cannot renumber the keys that layer {late.index} shares with layer "
                f"{late.source}, as a cut lies between them: k must be at most {late.source}"
            )
        return state

    def cut_after_source(self) -> LayerSpec | None:
        """Of the layers that get fewer tokens than the layer whose keys they share, that of the earliest."""
        late = [x for x in self.layers if x.shares_keys and self.is_cut_from_source(x.index)]
        return min(late, key=lambda x: x.source or 0, default=None)

    def is_cut_from_source(self, layer: int) -> bool:
        return self.cuts_before(layer) != self.cuts_before(self.layers[layer].source or 0)

    @property
    def keyed(self) -> int:
        """How many layers have keys of their own, and so a budget."""
        return sum(x.has_keys for x in self.layers)

    @property
    def lengths(self) -> list[int]:
        """By row: the real tokens seen."""
        return [self.columns - len(row.padding) for row in self.rows]

    @property
    def next_positions(self) -> list[int]:
        """By row: the rotary position of the next token of text."""
        rows = zip(self.lengths, self.rows, strict=True)
        return [length + (row.rope_deltas[-1][1] if row.rope_deltas else 0) for length, row in rows]

    @property
    def has_lost(self) -> bool:
        """Whether a plan has dropped or evicted anything."""
        return self.evicted_at > 0 or any(row.gone for row in self.rows)

    def advance(self, spans: SpanMap) -> None:
        padded, prompted, rows = not spans.real.all(), spans.prompt.any(), []
        for i, row in enumerate(self.rows if padded or prompted else ()):
            padding = ((~spans.real[i]).nonzero()[:, 0] + self.columns).tolist()
            text = spans.positions[i][spans.prompt[i] & ~spans.image[i]].tolist()
            rows.append(replace(row, padding=row.padding + tuple(padding), text=row.text + tuple(text)))
        self.rows, self.columns = tuple(rows) or self.rows, self.columns + spans.real.shape[1]

    def record_dropped(self, spans: SpanMap, kept: Tensor, cut: int) -> None:
        rows = []
        for i, row in enumerate(self.rows):
            dropped = list(row.dropped or ((),) * len(self.cuts))
            dropped[cut] += tuple(spans.positions[i][spans.real[i] & ~kept[i]].tolist())
            turns = row.turns
            if cut == len(self.cuts) - 1 and not torch.equal(kept[i], spans.real[i]):
                images = tuple(
                    range(x.start, x.tiles[-1].start + x.tiles[-1].tokens) for x in spans.images[i]
                )
                method, prompt_end = (
                    self.plan.tokens,
                    int(spans.positions[i].masked_fill(~spans.prompt[i], -1).max()) + 1,
                )
                # A vision method judges each image alone, and a token method all of a turn's together.
                end = (
                    0 if method is None else images[-1].stop if method.reads_question is False else prompt_end
                )
                turns += (Turn(images, end),)
            rows.append(replace(row, dropped=tuple(dropped), turns=turns))
        self.rows = tuple(rows)

    def record_rope_deltas(self, spans: SpanMap, position_ids: Tensor) -> None:
        """`position_ids` is [axes, batch, columns]. Stock keeps these on the model, for one request only."""
        ahead, rows = position_ids[-3:].amax(dim=0).cpu() - spans.positions, []
        for i, row in enumerate(self.rows):
            # Within an image the delta changes at every token, and a turn never ends there.
            ends = spans.real[i] & ~(spans.image[i] & torch.nn.functional.pad(spans.image[i, 1:], (0, 1)))
            pairs = zip(spans.positions[i, ends].tolist(), ahead[i, ends].tolist(), strict=True)
            changes = tuple(next(run) for _, run in groupby(pairs, lambda pair: pair[1]))
            rows.append(replace(row, rope_deltas=row.rope_deltas + changes))
        self.rows = tuple(rows)

    def record_shrinking(self, layer: int, held: Counts, bounded: Counts, column: int) -> Counts:
        """The entries that a layer goes on with: `bounded`, or fewer if it slides."""
        counts = tuple(map(self.layers[layer].retained, bounded))
        if bounded != held:
            self.evicted_at = column
        elif counts != held:
            self.slid_at = column
        return counts

    def cuts_before(self, layer: int) -> int:
        return bisect_right(self.cuts, layer)

    def _missing(self, layer: int) -> list[tuple[int, ...]]:
        """By row: the positions that never reached this layer."""
        return [row.gone_after(self.cuts_before(layer)) for row in self.rows]

    def rank_of_source(self, layer: int) -> int:
        """Where the keys that it attends to lie among the layers with keys."""
        source = self.layers[layer].source
        return self.layers[layer if source is None else source].rank

    def budgets(self, layer: int) -> list[int]:
        return [row.layer_budgets[self.layers[layer].rank] for row in self.rows]

    def tokens_seen(self, layer: int) -> Counts:
        """The real tokens that reached this layer."""
        return tuple(n - len(gone) for n, gone in zip(self.lengths, self._missing(layer), strict=True))

    def oldest_visible(self, layer: int, positions: Tensor) -> Tensor:
        """In a sliding layer: the lowest index that queries at these positions, [batch, n], can see."""
        oldest = self.layers[layer].oldest_visible(positions)
        for i, gone in enumerate(self._missing(layer)):
            if gone:
                oldest[i] -= torch.searchsorted(torch.tensor(gone), oldest[i])
        return oldest

    def expired(self, layer: int, index: Tensor, lengths: Sequence[int]) -> Tensor | None:
        """The slots that no token after the first `lengths` will see, or None if there can be none."""
        if not self.layers[layer].forgets(max(lengths)):
            return None
        oldest = self.oldest_visible(layer, torch.tensor(lengths)[:, None])
        return index < upload(oldest[:, None], index.device)

    def positions(self, layer: int, index: Tensor) -> Tensor:
        """Positions in the conversation, from indices among the tokens that reached this layer."""
        positions = index.to(torch.long, memory_format=torch.contiguous_format, copy=True)
        for i, gone in enumerate(self._missing(layer)):
            if gone:
                survivors_before = upload(torch.tensor(gone) - torch.arange(len(gone)), index.device)
                positions[i] += torch.searchsorted(survivors_before, positions[i], right=True)
        return positions

    def renumbered(self, source: int, layer: int, index: Tensor) -> Tensor:
        """From indices in the `source` layer to those in a later one; -1 for tokens that do not reach it."""
        positions, is_gone = self.positions(source, index), index < 0
        for i, gone in enumerate(self._missing(layer)):
            if gone:
                own = upload(torch.tensor(gone), index.device)
                before = torch.searchsorted(own, positions[i])
                is_gone[i] |= own[before.clamp(max=len(gone) - 1)] == positions[i]
                positions[i] -= before
        return positions.masked_fill_(is_gone, -1).to(index.dtype)
