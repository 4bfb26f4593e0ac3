"""Reading `generate`'s arguments: what the hooks on one forward cannot see."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.compat import given_cache
from vlmprune.engine.decoder.static import compiled_step
from vlmprune.engine.hf.pixels import pixel_inputs, skip_seen_images
from vlmprune.engine.kv.cache import state_of
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.layout import locate_images, mrope_positions, real_tokens
from vlmprune.engine.request import Request
from vlmprune.errors import InputError, UnsupportedError
from vlmprune.options import whole_number


def prepare_generation(request: Request, inputs: dict[str, Any]) -> None:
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
    state = state_of(given_cache(inputs), plan, decoder)
    state.is_watched = False

    if setting("assistant_early_exit"):
        raise UnsupportedError("assistant_early_exit changes the model's depth, which a plan cannot follow")
    if inputs.get("assistant_model") is not None or setting("prompt_lookup_num_tokens"):
        if plan.bound is not None and plan.bound.decode == "bounded":
            raise UnsupportedError(
                "assisted decoding must crop rejected drafts, which would need evicted entries back: "
                'use decode="grow"'
            )
        if state.columns:
            raise UnsupportedError("assisted decoding would feed a cache's tokens to it again: pass no cache")

    if (ids := inputs.get("input_ids") if inputs.get("inputs") is None else inputs["inputs"]) is not None:
        _read_prompt(request, state, inputs, ids)

    if (compile_config := setting("compile_config")) is not None and not setting("disable_compile"):
        request.compiled_step = compiled_step(compile_config, state, decoder.config._attn_implementation)
        inputs.pop("compile_config", None)  # or generate would warn that it cannot compile this cache

    if (chunk_size := setting("prefill_chunk_size")) is not None:
        # Chunked in the decoder instead, where the whole prompt is known. 5.17's own loses the images.
        request.chunk_size = whole_number("prefill_chunk_size", chunk_size, least=1)
        inputs["prefill_chunk_size"] = None
        if inputs.get("generation_config") is not None and defaults.prefill_chunk_size is None:
            inputs["generation_config"] = copy.copy(inputs["generation_config"])
            inputs["generation_config"].prefill_chunk_size = inputs.pop("prefill_chunk_size")


def _read_prompt(request: Request, state: BatchState, inputs: dict[str, Any], ids: Tensor) -> None:
    """Done here, as generate may keep from `forward` the inputs that say where image tokens lie."""
    family = request.family
    decoded = family.as_decoded({**inputs, "input_ids": ids}, generating=True)
    ids, mask, seen = decoded["input_ids"], decoded.get("attention_mask"), state.columns
    request.prompts, request.prompt_end = len(ids), (ids if mask is None else mask).shape[-1]
    if (new := request.prompt_end - seen) <= 0:
        raise InputError(
            f"the cache has seen {seen} tokens and the input has {request.prompt_end}: "
            "pass the whole conversation, with at least one new token"
        )
    state = replace(
        state, rows=state.rows[:: request.copies(len(state.rows))]
    )  # it may be repeated for beams
    real = real_tokens(mask, state, len(ids), new)

    if seen and family.takes_whole_conversation:
        whole = torch.ones_like(ids, dtype=torch.bool, device="cpu") if mask is None else mask.cpu().bool()
        request.resent_images = locate_images(family, ids, whole, decoded, replace(state, rows=()))
        rows = zip(request.resent_images, state.lengths, strict=True)
        request.images = tuple(tuple(x for x in images if x.start >= length) for images, length in rows)
        return
    if seen and ids.shape[1] == request.prompt_end:
        skip_seen_images(family, inputs, ids, seen)
        decoded = inputs
    request.images = locate_images(family, ids[:, -new:], real, decoded, state)
    request.pixels = pixel_inputs(family, inputs)
    if family.spatial_positions and inputs.get("position_ids") is None:
        positions = mrope_positions(family, ids[:, -new:], real, decoded, state)
        inputs["position_ids"] = torch.nn.functional.pad(positions, (seen, 0))
