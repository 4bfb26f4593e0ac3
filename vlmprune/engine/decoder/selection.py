"""The token stage: gathering what a token method needs at each cut, and recording who survives."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vlmprune.engine.context import Context
from vlmprune.engine.kv.tokens import ActiveTokens
from vlmprune.engine.scores import Attention
from vlmprune.methods.selection import image_tokens, select_rows
from vlmprune.methods.tokens.base import Cut, ImageTokens
from vlmprune.methods.tokens.lazy import States, upload

Unrotate = Callable[[int, Tensor, Tensor], Tensor]  # as `RoPE.unrotated`


class Selection:
    def __init__(self, context: Context) -> None:
        self.context, self.spans, self.cuts = context, context.spans, context.state.cuts
        self.method = context.plan.tokens
        self.own_cuts = [cut.layer for cut in context.state.own_cuts]
        self.reads = {cut.layer: cut.reads for cut in context.state.own_cuts if cut.reads is not None}
        # The survivors of each cut that is decided: [batch, columns], on the CPU.
        self.kept = [] if context.removes_tokens else [self.spans.real] * len(self.cuts)
        self._attention: dict[int, Tensor] = {}
        # With no cache, each step runs the prompt again, and must drop what the first one did.
        embeds, kept = context.request.first_selection or (None, [])
        is_repeat = embeds is not None and torch.equal(context.embeds[:, : embeds.shape[1]], embeds)
        self._earlier = kept if is_repeat else []
        if context.cache is None and embeds is None and context.request.prompt is not None:
            context.request.first_selection = context.embeds, self.kept

    def is_next(self, layer: int) -> bool:
        """Whether the first undecided cut lies before this layer."""
        return len(self.kept) < len(self.cuts) and self.cuts[len(self.kept)] == layer

    def is_read(self, layer: int) -> bool:
        """Whether the first undecided cut goes by this layer's attention."""
        return len(self.kept) < len(self.cuts) and self.reads.get(self.cuts[len(self.kept)]) == layer

    def _survivors(self) -> Tensor:
        return self.kept[-1] if self.kept else self.context.encoded

    def _candidates(self, row: int) -> Tensor:
        return (self.spans.prompt_images[row] & self._survivors()[row]).nonzero()[:, 0]

    def observe(self, attention: Attention, tokens: ActiveTokens, unrotate: Unrotate) -> None:
        """Record the mean attention that each candidate receives from the queries that the method names."""
        spans, new = self.spans, attention.queries.shape[2]
        for row in self.context.pruned_rows:
            assert self.method is not None
            columns, present = torch.arange(new), tokens.present[row]
            if tokens.columns is not None:  # they are on the device, but the survivors say the same
                columns = torch.full((new,), -1).masked_scatter_(present, self._survivors()[row].nonzero())
            prompt = spans.prompt[row].nonzero()[:, 0]
            queries = prompt[self.method.scoring_queries(spans.image[row, prompt])]
            asking = torch.isin(columns, queries) & present
            places = upload(torch.isin(columns, self._candidates(row)).nonzero()[:, 0], attention.keys.device)
            if self.method.rotates:
                mass = attention.row(row).mass(asking[None])[0, :, -new:].mean(dim=0)[places]
            else:
                mass = attention.row(row).mass_without_rope(asking, places, partial(unrotate, row))
            self._attention[row] = mass / int(asking.sum())

    def choose(self, hidden: Tensor) -> None:
        """Decide the next cut. `hidden` has the input's columns."""
        number, earlier = len(self.kept), self._earlier
        if number < len(earlier):
            kept = torch.cat([earlier[number], self.spans.real[:, earlier[number].shape[1] :]], dim=1)
        else:
            kept = self._survivors().clone()
            if self.cuts[number] in self.own_cuts:
                self._drop(kept, self.own_cuts.index(self.cuts[number]), hidden.detach())
        self.kept.append(kept)
        self.context.state.record_dropped(self.spans, kept, number)

    @torch.no_grad()
    def _drop(self, kept: Tensor, number: int, hidden: Tensor) -> None:
        """Clear in `kept` the tokens that fail this cut of the method's. All rows are chosen together."""
        method, spans, rows, asked = self.method, self.spans, [], []
        assert method is not None
        for row in self.context.pruned_rows:
            columns = self._candidates(row)
            cut = Cut(number, len(self.own_cuts), int(spans.prompt_images[row].sum()), len(columns))
            if (count := method.passing(cut)) < len(columns):
                # If the prompt ends in an image token, that token's logits begin the answer.
                ends_prompt = bool(columns[-1] == spans.prompt[row].nonzero()[-1])
                rows.append((row, columns))
                asked.append((self._tokens(row, columns, hidden, count), cut, ends_prompt))
        for (row, columns), survivors in zip(rows, select_rows(method, asked) if asked else (), strict=True):
            kept[row, columns] = False
            kept[row, columns[survivors]] = True

    def _tokens(self, row: int, columns: Tensor, hidden: Tensor, count: int) -> ImageTokens:
        spans, embeds, outputs = self.spans, self.context.embeds, self.context.encoder_outputs[row]
        assert self.method is not None
        recorded = {
            name: torch.cat([getattr(output, name) for output in outputs])
            for name in ("features", "saliency")
            if self.method.reads_encoder
        }
        return image_tokens(
            spans.images[row],
            (spans.image[row].cumsum(dim=0) - 1)[columns],
            States(hidden[row], upload(columns, hidden.device)),
            count,
            embeds[row, upload(spans.question(row), embeds.device)],
            self._attention.get(row),
            **recorded,
        )
