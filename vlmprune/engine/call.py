"""One call of the decoder under a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache

from vlmprune.engine.accounting import Tally, report_call
from vlmprune.engine.cache import PrunedCache, history_of
from vlmprune.engine.compat import CACHE_KEYWORD, given_cache
from vlmprune.engine.encoder import traces_for
from vlmprune.engine.feed import Feed
from vlmprune.engine.history import Row
from vlmprune.engine.layout import detect_spans
from vlmprune.engine.masks import MaskFormat, mask_format
from vlmprune.engine.request import Request
from vlmprune.engine.selection import Selection
from vlmprune.engine.shortcuts import allows_shortcuts, taking_shortcuts
from vlmprune.engine.step import Step
from vlmprune.engine.stopwatch import selecting
from vlmprune.engine.tap import STEP_KEYWORD
from vlmprune.errors import UnsupportedError
from vlmprune.models import Family
from vlmprune.spans import number_tokens


class Call:
    def __init__(
        self, request: Request, family: Family, decoder: Any, outer: Mapping[str, Any], inputs: dict[str, Any]
    ) -> None:
        """`outer` is what the model was called with, and `inputs` what it passed to its decoder.

        Every refusal is made here, before the cache changes.
        """
        assert request.plan is not None
        self.request, self.plan = request, request.plan
        self.family, self.decoder, self.inputs = family, decoder, inputs
        self.depth = len(decoder.layers)
        self.backend: str = decoder.config._attn_implementation
        self.masks = mask_format(self.backend)
        if inputs.get("inputs_embeds") is None:  # the model has left the embedding to its decoder
            inputs["inputs_embeds"] = decoder.get_input_embeddings()(inputs.pop("input_ids"))
        self.embeds: Tensor = inputs["inputs_embeds"]

        cache = self._cache_to_fill()
        known = history_of(cache, self.plan, decoder)
        self.spans = detect_spans(family, outer, known, request, self.embeds.shape[:2])
        self.sees_ahead = any(self.spans.images) and family.images_see_ahead(outer)
        self.late_features = family.take_late_features(inputs)
        keep = outer.get("logits_to_keep")
        self.wants_last_logits = isinstance(keep, int) and keep == 1
        self.kinds = self.spans.kinds()
        self.has_prompt = bool(self.spans.prompt.any())
        self.earlier = list(known.rows) or self._first_rows()
        self.first_column = known.columns
        self.parts = list(self._parts())
        self.traces = traces_for(request, self.spans)
        self.selection = Selection(self, known.cuts)
        self._check(cache, outer)

        self.cache = None if cache is None else PrunedCache.adopt(cache, known)
        self.history = known

    def _cache_to_fill(self) -> Any:
        cache, use_cache = given_cache(self.inputs), self.inputs.get("use_cache")
        if self.decoder.gradient_checkpointing and self.decoder.training:
            cache, use_cache = None, False
        if cache is None and (self.decoder.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()
        if cache is None and self.plan.bound is not None:
            raise UnsupportedError(
                f"{self.plan.bound.name} acts on the cache, and this call has none: "
                "it needs use_cache=True, and no gradient checkpointing"
            )
        return cache

    def _first_rows(self) -> list[Row]:
        bound = self.plan.bound
        if bound is None:
            return [Row()] * len(self.embeds)
        budgets = [bound.budget_for(tokens) for tokens in self.spans.prompt.sum(dim=1).tolist()]
        return [
            Row(budget=budget, layer_budgets=bound.layer_budgets(budget, self.depth)) for budget in budgets
        ]

    def _parts(self) -> Iterator[tuple[slice, Tensor, bool]]:
        """The passes to make: their columns, the tokens present in those, and whether they are prompt."""
        spans, size = self.spans, self.request.chunk_size
        width = spans.real.shape[1]
        answer = spans.real & ~spans.prompt
        chunked = size is not None and size < width
        if not self.has_prompt or not (chunked or (self.plan.bound is not None and answer.any())):
            yield slice(0, width), spans.real, self.has_prompt
            return
        # An answer follows in a pass of its own, so that it meets the cache as the prompt alone left it.
        end = int(spans.prompt.any(dim=0).nonzero()[-1]) + 1
        start = 0
        while start < end:
            stop = min(start + (size or end), end)
            while self.sees_ahead and stop < end and spans.image[:, stop - 1 : stop + 1].all(dim=1).any():
                stop += 1  # an image whose tokens see one another must arrive whole
            yield slice(start, stop), spans.prompt[:, start:stop], True
            start = stop
        if answer.any():
            columns = slice(int(answer.any(dim=0).nonzero()[0]), width)
            yield columns, answer[:, columns], False

    def _check(self, cache: Any, outer: Mapping[str, Any]) -> None:
        config, inputs = self.decoder.config, self.inputs
        chunks = sum(is_prompt for _, _, is_prompt in self.parts)
        if chunks > 1 and cache is None:
            raise UnsupportedError("prefill_chunk_size needs a cache: leave use_cache on")
        if chunks > 1 and self.selection.rows and self.plan.tokens and (k := max(self.selection.own_cuts)):
            raise UnsupportedError(
                f"{self.plan.tokens.name} at k={k} needs the prompt's end to choose, which chunked "
                "prefill reaches too late: leave prefill_chunk_size unset, or use a method at k=0"
            )
        if len(self.parts) > 1 and inputs.get("output_attentions", config.output_attentions):
            raise UnsupportedError(
                "output_attentions cannot be given for a prompt that runs in several passes"
            )
        position_ids = inputs.get("position_ids")
        reads_gaps = cache is None or self.masks is MaskFormat.PADDING_ONLY
        if position_ids is not None and position_ids.ndim == 3:  # only a fourth axis counts tokens
            position_ids = position_ids[0] if len(position_ids) == 4 else None
        unmasked = outer.get("attention_mask") is None and self.embeds.shape[1] > 1
        if reads_gaps and unmasked and position_ids is not None and (position_ids.diff() != 1).any():
            raise UnsupportedError("packed sequences are not supported: give each its own row of the batch")

    def allows_shortcuts(self) -> bool:
        return allows_shortcuts(self.decoder, self.inputs)

    def feed(self, columns: slice, present: Tensor, cuts: int) -> Feed:
        """Those of these tokens that pass the first `cuts` cuts, still in the input's columns."""
        firsts = [row.length - len(row.gone_after(cuts)) for row in self.earlier]
        index, survivors = self.spans.positions, present
        if cuts:
            kept = self.selection.kept[cuts - 1]
            index, survivors = number_tokens(kept, firsts), present & kept[:, columns]
        newest = index[:, columns].masked_fill(~survivors, -1).amax(dim=1).tolist()
        given = [max(first, last + 1) for first, last in zip(firsts, newest, strict=True)]
        return Feed.of(survivors, index[:, columns], self.kinds[:, columns], given, self.embeds.device)

    def run(self, forward: Callable[..., Any]) -> Any:
        tally = Tally(self)
        with nullcontext() if self.cache is None else self.cache.writing():
            self.history.rows = list(self.earlier)
            self.history.advance(self.spans)
            if self.family.spatial_positions and any(self.spans.images):
                self.history.record_shifts(self.spans, self.inputs["position_ids"])
            if self.selection.is_next(0):
                with selecting(self.embeds.device):
                    self.selection.choose(self.embeds)
            output = None
            for columns, present, is_prompt in self.parts:
                step = Step(self, columns, present, is_prompt)
                if len(self.parts) > 1 and not any(step.feed(0).slots.counts):
                    continue  # a chunk of nothing but padding and dropped tokens
                tally.begin_step()
                part = self._run_step(forward, step)
                tally.end_step(step)
                output = part if len(self.parts) == 1 else self._merged(output, part, step)
            if self.cache is not None and (self.embeds.shape[1] > 1 or not self.spans.real.all()):
                self.cache.trim()
        self.request.started, self.request.cache = True, self.cache
        report_call(self, tally)
        assert output is not None
        return (
            output if self.inputs.get("return_dict", self.decoder.config.return_dict) else output.to_tuple()
        )

    def _run_step(self, forward: Callable[..., Any], step: Step) -> Any:
        embeds = self.embeds[:, step.columns]
        own: dict[str, Any] = {
            "inputs_embeds": embeds,
            "position_ids": step.placement.position_ids,
            # Each layer gets a mask of its own later. Any 4-D tensor stops the decoder from building one.
            "attention_mask": embeds.new_empty(0, 0, 0, 0),
            "use_cache": self.cache is not None,
            "return_dict": True,
        }
        with taking_shortcuts(step) if step.is_hurried else nullcontext():
            output = forward(**{**self.inputs, **own, CACHE_KEYWORD: self.cache, STEP_KEYWORD: step})
        if step.decoding is not None:
            step.decoding.finish()

        def restored(hidden: Tensor | None, layer: int) -> Tensor | None:
            return None if hidden is None else step.feed(layer).scatter(hidden, embeds.shape[1])

        output.last_hidden_state = restored(output.last_hidden_state, self.depth - 1)
        if output.hidden_states is not None:
            output.hidden_states = tuple(
                restored(x, max(i - 1, 0)) for i, x in enumerate(output.hidden_states)
            )
        return output

    def _merged(self, whole: Any, part: Any, step: Step) -> Any:
        """The output so far, with one more step's columns written in."""

        def merged(into: Tensor | None, hidden: Tensor | None) -> Tensor | None:
            if hidden is None:
                return None
            into = hidden.new_zeros(self.embeds.shape) if into is None else into
            into[:, step.columns] += hidden.masked_fill(~step.present.to(hidden.device)[..., None], 0)
            return into

        changes: dict[str, Any] = {
            "last_hidden_state": merged(whole and whole.last_hidden_state, part.last_hidden_state)
        }
        if part.hidden_states is not None:
            earlier = whole.hidden_states if whole else [None] * len(part.hidden_states)
            changes["hidden_states"] = tuple(map(merged, earlier, part.hidden_states))
        return replace(part, **changes)
