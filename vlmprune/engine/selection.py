"""The token stage: which of a call's tokens pass each cut."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vlmprune.engine.attention import Attention
from vlmprune.engine.evidence import image_tokens
from vlmprune.engine.feed import Feed
from vlmprune.errors import OptionError
from vlmprune.methods import TokenMethod
from vlmprune.methods.tokens.base import Cut

if TYPE_CHECKING:
    from vlmprune.engine.call import Call


class Selection:
    """Masks are [batch, columns], on the CPU."""

    def __init__(self, call: Call, cuts: tuple[int, ...]) -> None:
        self.call, self.cuts, self.method, spans = call, cuts, call.plan.tokens, call.spans
        self.own_cuts = () if self.method is None else self.method.cuts(call.depth)
        self.encoded = spans.real.clone()  # all but the tokens of tiles that the vision stage left out
        for row, traces in enumerate(call.traces):
            if traces:
                self.encoded[row, spans.image[row]] = ~torch.cat([trace.skipped for trace in traces])
        self.choosable = spans.image & spans.prompt
        self.totals: list[int] = self.choosable.sum(dim=1).tolist()
        left = (self.choosable & self.encoded).sum(dim=1).tolist()
        self.rows = [
            row
            for row, total in enumerate(self.totals)
            if self.method is not None and total and self.method.survivors(total) < left[row]
        ]
        self.removes = bool(self.rows) or not torch.equal(self.encoded, spans.real)
        self.kept = [] if self.removes else [spans.real] * len(cuts)  # by cut, as far as they are settled
        self._attention: dict[int, Tensor] = {}

    def is_next(self, layer: int) -> bool:
        """Whether the first cut that is not settled lies before this layer."""
        return len(self.kept) < len(self.cuts) and self.cuts[len(self.kept)] == layer

    def _candidates(self, row: int) -> Tensor:
        return (self.choosable[row] & (self.kept[-1] if self.kept else self.encoded)[row]).nonzero()[:, 0]

    def observe(self, attention: Attention, feed: Feed, rotation: tuple[Tensor, Tensor]) -> None:
        """Note the mean attention that each candidate receives from the queries that the method names."""
        spans, new = self.call.spans, attention.queries.shape[2]
        numbers = torch.arange(spans.real.shape[1])[None]
        columns = feed.gather(numbers).expand(len(spans.real), -1)[:, :new]
        for row in self.rows:
            assert self.method is not None
            prompt = spans.prompt[row].nonzero()[:, 0]
            queries = prompt[self.method.scoring_queries(spans.image[row, prompt])]
            wanted = torch.isin(columns[row], queries) & feed.present[row]
            places = torch.isin(columns[row], self._candidates(row)).nonzero()[:, 0]
            if self.method.rotates:
                received = attention.row(row).received(wanted[None])[0, :, -new:].mean(dim=0)[places]
            else:
                cos, sin = (part.expand(len(columns), -1, -1)[row] for part in rotation)
                received = attention.row(row).received_unrotated(wanted, places, cos, sin)
            self._attention[row] = received / int(wanted.sum())

    def choose(self, hidden: Tensor) -> None:
        """Settle the next cut. `hidden` has the input's columns."""
        call, number = self.call, len(self.kept)
        earlier = call.request.kept
        if number < len(earlier):
            kept = torch.cat([earlier[number], call.spans.real[:, earlier[number].shape[1] :]], dim=1)
        else:
            kept = (self.kept[-1] if self.kept else self.encoded).clone()
            for row in self.rows if self.cuts[number] in self.own_cuts else ():
                kept[row, self._losers(row, self.own_cuts.index(self.cuts[number]), hidden[row])] = False
            earlier.append(kept)
        self.kept.append(kept)
        call.history.record_dropped(call.spans, kept, number)

    @torch.no_grad()
    def _losers(self, row: int, number: int, hidden: Tensor) -> Tensor:
        method, columns = self.method, self._candidates(row)
        assert method is not None
        cut = Cut(number, len(self.own_cuts), self.totals[row], len(columns))
        if (count := method.passing(cut)) >= len(columns):
            return columns[:0]
        tokens = image_tokens(self.call, row, columns, count, hidden, self._attention.get(row))
        ranked = _checked(method, method.score(tokens), len(tokens)).argsort(descending=True, stable=True)
        if columns[-1] == self.call.spans.prompt[row].nonzero()[-1]:  # its logits begin the answer
            last = len(columns) - 1
            ranked = torch.cat([torch.tensor([last]), ranked[ranked != last]])
        losers, spared = ranked[count:], method.spared(tokens, cut)
        return columns[losers if spared is None else losers[~spared.cpu()[losers]]]


def _checked(method: TokenMethod, scores: object, count: int) -> Tensor:
    source = f"{type(method).__name__}.score"
    if not isinstance(scores, Tensor) or scores.shape != (count,):
        found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise OptionError(f"{source} must return a tensor of shape [{count}], one score a token, not {found}")
    if scores.isnan().any():
        raise OptionError(
            f"{source} returned NaN; if the model overflows in float16, use bfloat16 or float32"
        )
    return scores.cpu().double()
