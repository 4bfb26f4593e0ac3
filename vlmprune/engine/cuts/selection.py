"""The token stage: gathering what a token method needs at each cut, and recording who survives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.attention.rope import RoPE
from vlmprune.engine.attention.scores import Attention
from vlmprune.engine.cuts.method_inputs import Observed, method_inputs
from vlmprune.engine.inputs.context import Context
from vlmprune.engine.inputs.request import FirstSelection, Merge
from vlmprune.engine.inputs.turns import PromptTurn
from vlmprune.engine.kv.tokens import ActiveTokens
from vlmprune.methods.selection import merge_rows, select_rows
from vlmprune.methods.tokens.base import Cut
from vlmprune.methods.tokens.lazy import States


class Selection:
    def __init__(self, context: Context) -> None:
        self.context, self.spans, self.cuts = context, context.spans, context.state.cuts
        self.method = context.plan.tokens
        self.own_cuts = [cut.layer for cut in context.state.own_cuts]
        self.reads = {cut.layer: cut.reads for cut in context.state.own_cuts if cut.reads is not None}
        # The survivors of each cut that is decided: [batch, columns], on the CPU.
        self.kept = [] if context.removes_tokens else [self.spans.real] * len(self.cuts)
        self._observed: dict[PromptTurn, Observed] = {}
        self._merges: dict[int, list[Merge]] = {}  # by the layer that they enter
        self._earlier: list[Tensor] = []
        # With no cache, each step runs the prompt again, and must drop what the first one did.
        if (first := context.request.first_selection) is None:
            if context.cache is None and context.request.prompt is not None:
                context.request.first_selection = FirstSelection(context.embeds, self.kept, self._merges)
        elif torch.equal(context.embeds[:, : first.embeds.shape[1]], first.embeds):
            self._earlier, self._merges = first.kept, first.merges

    def is_next(self, layer: int) -> bool:
        """Whether the first undecided cut lies before this layer."""
        return len(self.kept) < len(self.cuts) and self.cuts[len(self.kept)] == layer

    def is_read(self, layer: int) -> bool:
        """Whether the first undecided cut goes by this layer's attention."""
        return len(self.kept) < len(self.cuts) and self.reads.get(self.cuts[len(self.kept)]) == layer

    def _survivors(self) -> Tensor:
        return self.kept[-1] if self.kept else self.context.encoded

    def observe(self, attention: Attention, tokens: ActiveTokens, rope: RoPE, module: Any) -> None:
        """Record the mean attention that each candidate receives from the queries that the method names."""
        method, spans, new = self.method, self.spans, attention.queries.shape[2]
        for turn in dict.fromkeys(pool.turn for pool in self.context.pools):
            assert method is not None
            row, own = turn.row, attention.row(turn.row)
            columns, present = torch.arange(new), tokens.present[row]
            if tokens.columns is not None:  # they are on the device, but the survivors say the same
                columns = torch.full((new,), -1).masked_scatter_(present, self._survivors()[row].nonzero())
            prompt = turn.prompt.nonzero()[:, 0]
            queries = prompt[method.scoring_queries(spans.image[row, prompt])]
            asking = torch.isin(columns, queries) & present
            candidates = (turn.is_image & turn.prompt & self._survivors()[row]).nonzero()[:, 0]
            places = upload(torch.isin(columns, candidates).nonzero()[:, 0], attention.keys.device)
            if method.rotates:
                mass = own.mass(asking[None])[0, :, -new:].mean(dim=0)[places]
            else:
                mass = own.mass_without_rope(asking, places, partial(rope.unrotated, module, row))
            keys = (own, rope.turner(module, row)) if "keys" in method.needs else (None, None)
            self._observed[turn] = Observed(candidates, mass / int(asking.sum()), columns, *keys)

    def choose(self, hidden: Tensor) -> None:
        """Decide the next cut. `hidden` has the input's columns."""
        number, earlier = len(self.kept), self._earlier
        if number < len(earlier):
            kept = torch.cat([earlier[number], self.spans.real[:, earlier[number].shape[1] :]], dim=1)
        else:
            kept = self._survivors().clone()
            if self.cuts[number] in self.own_cuts:
                self._drop(kept, self.cuts[number], hidden.detach())
        self.kept.append(kept)
        self._observed.clear()
        self.context.state.record_dropped(self.spans, kept, number)

    @torch.no_grad()
    def _drop(self, kept: Tensor, layer: int, hidden: Tensor) -> None:
        """Clear in `kept` the tokens that fail the method's cut before this layer, in all rows together."""
        method, number, places, asked = self.method, self.own_cuts.index(layer), [], []
        assert method is not None
        for pool in self.context.pools:
            turn = pool.turn
            columns = (pool.members & self._survivors()[turn.row]).nonzero()[:, 0]
            cut = Cut(number, len(self.own_cuts), int(pool.members.sum()), len(columns))
            if (count := pool.sized.checked_passing(cut)) < len(columns):
                # If the prompt ends in an image token, that token's logits begin the answer.
                ends_prompt = bool(columns[-1] == turn.prompt.nonzero()[-1])
                tokens = method_inputs(
                    self.context, turn, columns, hidden, count, number, self._observed.get(turn)
                )
                places.append((turn.row, columns))
                asked.append((tokens, cut, ends_prompt))
        chosen = select_rows(method, asked) if asked else ()
        for (row, columns), (tokens, _, _), survivors in zip(places, asked, chosen, strict=True):
            kept[row, columns] = False
            kept[row, columns[survivors]] = True
            if method.merges:
                self._merges.setdefault(layer, []).append(Merge(row, columns, tokens, survivors))

    def merges_before(self, layer: int) -> bool:
        return layer in self._merges

    def merged(self, layer: int, hidden: Tensor) -> Tensor:
        """`hidden`, in the input's columns, with the states that the method gives its survivors."""
        assert self.method is not None
        # With no cache the layer may run again, for a later step or for a gradient.
        merges = self._merges[layer] if self.context.cache is None else self._merges.pop(layer)
        rows = [
            (x.tokens.with_states(States(hidden[x.row], upload(x.columns, hidden.device))), x.kept)
            for x in merges
        ]
        places = torch.cat([x.columns[x.kept] + x.row * hidden.shape[1] for x in merges])
        states = torch.cat(merge_rows(self.method, rows))
        return hidden.flatten(0, 1).index_copy(0, upload(places, hidden.device), states).view_as(hidden)
