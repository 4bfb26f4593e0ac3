"""Running `generate` under a plan, and reading from its arguments what no single forward can see."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from vlmprune.engine.compat import given_cache
from vlmprune.engine.compiled import compiled_step
from vlmprune.engine.hf.drafts import prepare_drafts, with_drafts
from vlmprune.engine.hf.embeddings import identify_tokens
from vlmprune.engine.hf.history import check_continuation, move_to_host
from vlmprune.engine.hf.pixels import pixel_inputs, skip_seen_images
from vlmprune.engine.inputs.layout import locate_images, mrope_positions, real_tokens
from vlmprune.engine.inputs.prompt import Prompt
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.cache import PrunedCache, state_of
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.reporting.long_answers import with_warning
from vlmprune.errors import InputError, UnsupportedError, VLMPruneError, warn
from vlmprune.models.base import MERGED, Family
from vlmprune.plan.options import whole_number


def generate(request: Request, stock: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    try:
        _prepare(request, inputs)
        output = stock(**inputs)
        _warn_if_nothing_was_compiled(request)
    except VLMPruneError as error:
        if not getattr(inputs.get("generation_config"), "is_assistant", False):
            raise
        raise UnsupportedError(
            f"the assistant_model is pruned, and {request.plan} cannot run on the inputs and the cache that "
            f"assisted decoding hands it: unprune() the assistant. The cause: {error}"
        ) from error
    finally:
        if request.speculation is not None:
            request.speculation.linears.remove()
        for cache in [x for x in request.caches if isinstance(x, PrunedCache)]:  # a reset one is stock again
            cache.end_generation()
            move_to_host(cache)
            if request.has_drafts:
                cache.stop_recording_past()
        if isinstance(request.cache, PrunedCache):
            request.report(request.cache.last_report)
    if request.last_report is not None:
        if isinstance(request.cache, PrunedCache):
            request.cache.last_report = with_drafts(request, request.last_report)
        request.report(with_warning(request, with_drafts(request, request.last_report)))
    return output


def _warn_if_nothing_was_compiled(request: Request) -> None:
    cache, prompt = request.cache, request.prompt
    if request.compiled_step is None or request.has_compiled or prompt is None or cache is None:
        return
    if request.plan.evicts_while_decoding and cache.get_seq_length() > prompt.end:
        message = "compile_config had no effect, as a layer or row never reached its budget"
        warn(message)


def _prepare(request: Request, inputs: dict[str, Any]) -> None:
    """Fill in the request, refuse what cannot work, and take over what the engine does itself."""
    plan, decoder, defaults = request.plan, request.family.decoder, request.family.model.generation_config

    def setting(name: str) -> Any:
        if name in inputs:
            return inputs[name]
        given = getattr(inputs.get("generation_config"), name, None)
        return getattr(defaults, name, None) if given is None else given

    if (kind := setting("cache_implementation")) not in (None, "dynamic", "hybrid"):  # hybrid means unset
        raise UnsupportedError(
            f"entries cannot be removed from cache_implementation={kind!r}: leave it unset"
        )
    given = inputs.get("use_cache", getattr(inputs.get("generation_config"), "use_cache", None))
    if given is None and defaults.use_cache is False:
        cause = "this checkpoint's generation_config turns the cache off"
        if plan.compressor is not None:
            raise UnsupportedError(
                f"{cause}, and {plan.compressor.name} needs one: pass use_cache=True to generate"
            )
        message = f"{cause}, so the prompt is run and pruned again for each new token: pass use_cache=True"
        warn(message)
    state = state_of(given_cache(inputs), plan, decoder)
    state.is_watched = False

    if setting("assistant_early_exit"):
        raise UnsupportedError("assistant_early_exit changes the model's depth, which a plan cannot follow")
    request.has_drafts = inputs.get("assistant_model") is not None or bool(
        setting("prompt_lookup_num_tokens") or setting("use_mtp")
    )
    if (request.has_drafts or setting("is_assistant")) and plan.evicts_while_decoding:
        raise UnsupportedError(
            "assisted decoding must crop rejected drafts, which would need evicted entries back: "
            'use decode="grow"'
        )
    if request.has_drafts and state.columns:
        raise UnsupportedError("assisted decoding would feed a cache's tokens to it again: pass no cache")

    request.samples = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
    request.reorders_rows = (setting("num_beams") or 1) > 1
    request.has_custom_loop = inputs.get("custom_generate") is not None
    if inputs.get("attention_mask") is None and not request.family.takes_whole_conversation:
        _infer_mask(inputs, setting("pad_token_id"), setting("eos_token_id"))
    if not setting("is_assistant"):  # transformers keeps an assistant's cache in step by itself
        check_continuation(request.family, given_cache(inputs), inputs, _ids(inputs))
        state = state_of(given_cache(inputs), plan, decoder)  # the check may have emptied the cache
    request.prompt = _read_prompt(request.family, state, inputs)

    if (compile_config := setting("compile_config")) is not None and not setting("disable_compile"):
        request.compiled_step = compiled_step(compile_config, state, decoder.config._attn_implementation)
        inputs.pop("compile_config", None)  # or generate would warn that it cannot compile this cache

    prepare_drafts(request, state, inputs, setting)

    if (chunk_size := setting("prefill_chunk_size")) is not None:
        # Chunked in the decoder, where the whole prompt is known. Stock chunking on 5.17 drops the pixels.
        request.chunk_size = whole_number("prefill_chunk_size", chunk_size, least=1)
        inputs["prefill_chunk_size"] = None
        if inputs.get("generation_config") is not None and defaults.prefill_chunk_size is None:
            inputs["generation_config"] = copy.copy(inputs["generation_config"])
            inputs["generation_config"].prefill_chunk_size = inputs.pop("prefill_chunk_size")


def _ids(inputs: dict[str, Any]) -> Any:
    return inputs.get("input_ids") if inputs.get("inputs") is None else inputs["inputs"]


def _infer_mask(inputs: dict[str, Any], pad: Any, eos: Any) -> None:
    """As `generate` would do later: pad tokens are padding, unless that token also ends an answer."""
    if (
        (ids := _ids(inputs)) is None
        or pad is None
        or (eos is not None and (torch.as_tensor(eos) == pad).any())
    ):
        return
    if (ids == pad).any():
        inputs["attention_mask"] = (ids != pad).long()


def reread_prompt(request: Request, inputs: dict[str, Any]) -> None:
    """From the first forward's arguments, with the image sizes that only `generate` was given."""
    assert request.prompt is not None
    state = state_of(given_cache(inputs), request.plan, request.family.decoder)
    names = [
        x for x in ("input_ids", "inputs_embeds", "attention_mask") if isinstance(inputs.get(x), torch.Tensor)
    ]
    own = {name: inputs[name][:: request.samples] for name in names}
    if names and "attention_mask" not in own:
        rows, width = own[names[0]].shape[:2]
        own["attention_mask"] = torch.ones(rows, state.columns + width, dtype=torch.long)
    request.prompt = _read_prompt(request.family, state, {**inputs, **request.prompt.pixels, **own})


def _read_prompt(family: Family, state: BatchState, inputs: dict[str, Any]) -> Prompt | None:
    given, embeds, seen = _ids(inputs), inputs.get("inputs_embeds"), state.columns
    if embeds is not None and given is not None and given.shape != embeds.shape[:2]:
        given = None  # these ids are not the prompt: generate only puts them before the answer
    decoded = family.as_decoded(identify_tokens(family, {**inputs, "input_ids": given}), generating=True)
    if (ids := decoded.get("input_ids")) is None:
        return None  # its first forward decides whether it can run
    mask = decoded.get("attention_mask")
    end = (ids if mask is None else mask).shape[-1]
    if (new := end - seen) <= 0:
        raise InputError(
            f"the cache has seen {seen} tokens and the input has {end}: "
            "pass the whole conversation, with at least one new token"
        )
    copies = max(1, len(state.rows) // len(ids))  # the cache may have been repeated for beams
    state = replace(state, rows=state.rows[::copies])
    real, resent, sizes = real_tokens(mask, state, len(ids), new), None, {}

    if seen and family.takes_whole_conversation:
        whole = torch.ones_like(ids, dtype=torch.bool, device="cpu") if mask is None else mask.cpu().bool()
        resent = locate_images(family, ids, whole, decoded, replace(state, rows=()))
        images = tuple(
            tuple(x for x in row if x.start >= n) for row, n in zip(resent, state.lengths, strict=True)
        )
    else:
        if seen and ids.shape[1] == end:
            skip_seen_images(family, inputs, decoded, seen)
            merged = [x for x in decoded.get(MERGED, ()) if family.is_token_of(x, ids)[:, seen:].any()]
            decoded = {**inputs, MERGED: merged}
        sizes = _sizes_on_host(pixel_inputs(family, decoded))
        images = locate_images(family, ids[:, -new:], real, {**decoded, **sizes}, state)
    if family.spatial_positions and inputs.get("position_ids") is None:
        positions = mrope_positions(family, None if given is None else ids[:, -new:], real, decoded, state)
        inputs["position_ids"] = torch.nn.functional.pad(positions, (seen, 0)).to(ids.device)
    embeds = None if embeds is None else embeds[:, -new:]
    return Prompt(ids[:, -new:], embeds, real, end, images, pixel_inputs(family, decoded), sizes, resent)


def _sizes_on_host(pixels: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tables of image sizes among the pixel inputs, so that reading them again waits for nothing."""
    tables = {name: x for name, x in pixels.items() if isinstance(x, torch.Tensor) and x.ndim == 2}
    return {name: x.cpu() for name, x in tables.items() if not x.is_floating_point()}
