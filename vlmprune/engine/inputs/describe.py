"""Describing a decoder forward before it runs. Every refusal is made here, before the cache changes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from vlmprune.engine.attention.formats import MaskFormat, mask_format
from vlmprune.engine.compat import given_cache, wants_router_logits
from vlmprune.engine.inputs.context import Chunk, Context
from vlmprune.engine.inputs.layout import detect_spans
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.inputs.turns import pools_of, prompt_turns
from vlmprune.engine.kv.cache import PrunedCache, state_of
from vlmprune.engine.kv.state import SequenceState
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.engine.vision.overview import Shares, print_shares
from vlmprune.errors import UnsupportedError
from vlmprune.models.base import modality_of
from vlmprune.plan.plan import Plan
from vlmprune.spans import SpanMap


def describe(request: Request, arguments: Mapping[str, Any], inputs: dict[str, Any]) -> Context:
    plan, family, decoder = request.plan, request.family, request.family.decoder
    if inputs.get("inputs_embeds") is None:  # the model has left the embedding to its decoder
        inputs["inputs_embeds"] = decoder.get_input_embeddings()(inputs.pop("input_ids"))
    embeds, cache = inputs["inputs_embeds"], _cache_to_fill(plan, decoder, inputs)
    state = state_of(cache, plan, decoder)
    spans = detect_spans(request, arguments, state, embeds.shape[:2])
    state.rows = state.rows or _first_rows(plan, spans, state.keyed)
    is_bidirectional = any(spans.images) and family.images_are_bidirectional(arguments)
    outputs, encoded = _encoder_outputs(request, spans), spans.real.clone()
    for row, own in enumerate(outputs):
        if own:
            encoded[row, spans.image[row]] = ~torch.cat([output.skipped for output in own])
    turns, pools, printed = [], [], _print_shares(request, arguments, spans)
    if (method := plan.tokens) is not None:
        # Under a cache method, what follows the first prompt runs in a pass of its own, after every cut.
        turns = list(prompt_turns(spans, method, plan.compressor is None or not max(state.cuts)))
        pools = [
            pool
            for turn in turns
            for pool in pools_of(turn, method, family.encodes_tiles, printed[turn.row])
            if pool.sized.survivors(int(pool.members.sum())) < (pool.members & encoded[turn.row]).sum()
        ]
    is_one_token = (
        embeds.shape[1] == 1 and state.columns > 0 and bool(spans.real.all()) and not any(spans.images)
    )
    context = Context(
        request=request,
        plan=plan,
        decoder=decoder,
        backend=decoder.config._attn_implementation,
        inputs=inputs,
        embeds=embeds,
        spans=spans,
        chunks=list(_chunks(spans, plan, request.chunk_size, is_bidirectional)),
        cache=cache,
        state=state,
        past=replace(state),
        encoder_outputs=outputs,
        encoded=encoded,
        turns=turns,
        pools=pools,
        printed=printed,
        removes_tokens=bool(pools) or not torch.equal(encoded, spans.real),
        deepstack_features=family.take_deepstack_features(inputs),
        is_bidirectional=is_bidirectional,
        wants_last_logits=isinstance(keep := arguments.get("logits_to_keep"), int) and keep == 1,
        wants_attentions=bool(inputs.get("output_attentions", decoder.config.output_attentions)),
        is_one_token=is_one_token,
        targets=_targets(arguments),
    )
    _check(context, has_mask=arguments.get("attention_mask") is not None)
    if cache is not None:
        PrunedCache.adopt(cache, state, records_past=request.has_drafts)
    return context


def _print_shares(request: Request, arguments: Mapping[str, Any], spans: SpanMap) -> Shares:
    method, prompt, rows = request.plan.tokens, request.prompt, len(spans.images)
    if method is None or not method.follows_print or not any(spans.images):
        return [{}] * rows
    if prompt is None:
        return print_shares(request.family, arguments, spans.images)
    shares = print_shares(request.family, prompt.pixels, prompt.resent_images or prompt.images)
    return [row for row in shares for _ in range(request.copies(rows))]


def _targets(arguments: Mapping[str, Any]) -> torch.Tensor | None:
    shifted, labels = arguments.get("shift_labels"), arguments.get("labels")
    targets: torch.Tensor | None = shifted if shifted is not None or labels is None else labels[:, 1:]
    return targets


def _cache_to_fill(plan: Plan, decoder: Any, inputs: Mapping[str, Any]) -> Any:
    cache, use_cache = given_cache(inputs), inputs.get("use_cache")
    if decoder.gradient_checkpointing and decoder.training:
        cache, use_cache = None, False
    if cache is None and (decoder.config.use_cache if use_cache is None else use_cache):
        cache = DynamicCache()
    if cache is None and plan.compressor is not None:
        raise UnsupportedError(
            f"{plan.compressor.name} acts on the cache, and this call has none: "
            "it needs use_cache=True, and no gradient checkpointing"
        )
    return cache


def _first_rows(plan: Plan, spans: SpanMap, depth: int) -> tuple[SequenceState, ...]:
    if (bound := plan.bound) is None:
        return (SequenceState(),) * len(spans.real)
    budgets = [bound.budget_for(tokens) for tokens in spans.prompt.sum(dim=1).tolist()]
    return tuple(SequenceState(budget=x, layer_budgets=bound.layer_budgets(x, depth)) for x in budgets)


def _encoder_outputs(request: Request, spans: SpanMap) -> list[list[EncoderOutput]]:
    outputs: list[list[EncoderOutput]] = [[] for _ in spans.images]
    for row, images in enumerate(spans.images if request.plan.encoder else ()):
        # The encoder may have run before beams repeated the rows, and on images that the cache holds too.
        left = {name: list(x[row * len(x) // len(outputs)]) for name, x in request.encoder_outputs.items()}
        for image in reversed(images):
            if not left.get(modality_of(image)):
                raise UnsupportedError(
                    f"{request.plan} needs to run the image encoder itself: "
                    "pass the pixels, not encoded features"
                )
            outputs[row].insert(0, left[modality_of(image)].pop())
    return outputs


def _chunks(spans: SpanMap, plan: Plan, size: int | None, is_bidirectional: bool) -> Iterator[Chunk]:
    width, has_prompt, answer = spans.real.shape[1], bool(spans.prompt.any()), spans.real & ~spans.prompt
    if not has_prompt or not ((size or width) < width or (plan.compressor is not None and answer.any())):
        yield Chunk(slice(0, width), spans.real, has_prompt)
        return
    # An answer follows in a chunk of its own, so that it meets the cache as the prompt alone left it.
    start, end = 0, int(spans.prompt.any(dim=0).nonzero()[-1]) + 1
    while start < end:
        stop = min(start + (size or end), end)
        while is_bidirectional and stop < end and spans.image[:, stop - 1 : stop + 1].all(dim=1).any():
            stop += 1  # an image whose tokens see one another must arrive whole
        yield Chunk(slice(start, stop), spans.prompt[:, start:stop], True)
        start = stop
    if answer.any():
        columns = slice(int(answer.any(dim=0).nonzero()[0]), width)
        yield Chunk(columns, answer[:, columns], False)


def _check(context: Context, has_mask: bool) -> None:
    inputs, method, form = context.inputs, context.plan.tokens, mask_format(context.backend)
    is_chunked = sum(chunk.is_prompt for chunk in context.chunks) > 1
    if is_chunked and context.cache is None:
        raise UnsupportedError("prefill_chunk_size needs a cache: leave use_cache on")
    if is_chunked and context.pools and method and (k := max(context.state.cuts)):
        raise UnsupportedError(
            f"{method.name} at k={k} needs the prompt's end to choose, which chunked "
            "prefill reaches too late: leave prefill_chunk_size unset, or use a method at k=0"
        )
    if len(context.chunks) > 1 and context.wants_attentions:
        raise UnsupportedError("output_attentions cannot be given for a prompt that runs in several passes")
    if context.wants_attentions and (quantiser := context.plan.quantiser) and quantiser.read != 1:
        raise UnsupportedError("output_attentions needs a step to read every block: set read=1.0")
    if context.removes_tokens and wants_router_logits(context.decoder, inputs):
        raise UnsupportedError(
            "output_router_logits needs every token in every layer, and this plan drops some: turn it off"
        )
    if inputs.get("return_shared_kv_states") or inputs.get("shared_kv_states") is not None:
        raise UnsupportedError(
            "shared_kv_states cannot leave or enter a pruned decoder, whose layers hold different tokens: "
            "use an assistant_model that keeps keys of its own"
        )
    position_ids = inputs.get("position_ids")
    if position_ids is not None and position_ids.ndim == 3:  # only a fourth axis counts tokens
        position_ids = position_ids[0] if len(position_ids) == 4 else None
    reads_gaps = (context.cache is None or form is MaskFormat.PADDING_ONLY) and context.embeds.shape[1] > 1
    if reads_gaps and not has_mask and position_ids is not None and (position_ids.diff() != 1).any():
        raise UnsupportedError("packed sequences are not supported: give each its own row of the batch")
