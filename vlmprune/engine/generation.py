"""Reading `generate`'s arguments: what the hooks on one forward call cannot see."""

import copy
from typing import Any

from vlmprune.engine.cache import check_cache
from vlmprune.engine.compat import given_cache
from vlmprune.engine.request import Request
from vlmprune.errors import InputError, UnsupportedError
from vlmprune.models import Family
from vlmprune.options import whole_number


def prepare_generation(
    request: Request, model: Any, family: Family, layers: int, inputs: dict[str, Any]
) -> None:
    """Fill in the request, refuse what cannot work, and take over what the engine does itself."""
    plan = request.plan
    assert plan is not None

    def setting(name: str) -> Any:
        if name in inputs:
            return inputs[name]
        given = getattr(inputs.get("generation_config"), name, None)
        return getattr(model.generation_config, name, None) if given is None else given

    if (kind := setting("cache_implementation")) not in (None, "dynamic"):
        raise UnsupportedError(
            f"entries cannot be removed from cache_implementation={kind!r}: leave it unset"
        )
    cache = given_cache(inputs)
    if cache is not None:
        check_cache(cache, plan, layers)
    seen = 0 if cache is None else cache.get_seq_length()

    if setting("assistant_early_exit"):
        raise UnsupportedError("assistant_early_exit changes the model's depth, which a plan cannot follow")
    if inputs.get("assistant_model") is not None or setting("prompt_lookup_num_tokens"):
        if plan.bound is not None and plan.bound.decode == "bounded":
            raise UnsupportedError(
                "assisted decoding must crop rejected drafts, which would need evicted entries back: "
                'use decode="grow"'
            )
        if seen:
            raise UnsupportedError("assisted decoding would feed a cache's tokens to it again: pass no cache")

    ids = inputs.get("input_ids") if inputs.get("inputs") is None else inputs["inputs"]
    mask = inputs.get("attention_mask")
    if ids is not None:
        request.prompts, request.prompt_end = len(ids), (ids if mask is None else mask).shape[-1]
        if seen >= request.prompt_end:
            raise InputError(
                f"the cache has seen {seen} tokens and the input has {request.prompt_end}: "
                "pass the whole conversation, with at least one new token"
            )
        if seen and inputs.get("pixel_values") is not None and ids.shape[1] == request.prompt_end:
            _skip_seen_images(family, inputs, ids, seen)

    if (chunk_size := setting("prefill_chunk_size")) is not None:
        # Chunked in the decoder instead, where the whole prompt is known. 5.17's own loses the images.
        request.chunk_size = whole_number("prefill_chunk_size", chunk_size, least=1)
        inputs["prefill_chunk_size"] = None
        if inputs.get("generation_config") is not None and model.generation_config.prefill_chunk_size is None:
            inputs["generation_config"] = copy.copy(inputs["generation_config"])
            inputs["generation_config"].prefill_chunk_size = inputs.pop("prefill_chunk_size")


def _skip_seen_images(family: Family, inputs: dict[str, Any], ids: Any, seen: int) -> None:
    """A processor given the whole conversation returns every picture, though the cache holds some."""
    is_image = ids == family.image_token_id
    tile_tokens = family.tile_tokens(inputs)
    tiles = [(part.sum(dim=1) // tile_tokens).tolist() for part in (is_image[:, :seen], is_image)]
    pixels = family.without_seen(inputs, *tiles)
    for name in family.pixel_inputs:
        inputs.pop(name, None)
    inputs.update(pixels)
