"""Finding the images in a call that brings `inputs_embeds`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlmprune.models.base import MERGED, Family

FIRST_STAND_IN = 2**40  # above any vocabulary
COMPARED_WIDTH = 16  # so many of an embedding's values tell it from any other


@torch.no_grad()
def identify_tokens(family: Family, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with the ids and modalities that the embeddings show. They are not for the model."""
    ids, embeds, markers = inputs.get("input_ids"), inputs.get("inputs_embeds"), family.token_ids
    if embeds is None or min(markers.values()) < 0:  # a negative id has no embedding
        return dict(inputs)
    embed, shown = family.model.get_input_embeddings(), family.modalities(inputs)

    def is_token(token: int) -> Tensor:
        own = embed(torch.full((1,), token, device=embeds.device)).to(embeds)
        matches: Tensor = (embeds == own).all(dim=-1)
        return matches

    if ids is not None and ids.shape == embeds.shape[:2]:
        # Where the ids mark an image and the embeddings are not the marker's, features have been written in.
        marked = {x: family.is_token_of(x, ids).to(embeds.device) for x in markers if x not in shown}
        return {
            **inputs,
            MERGED: [x for x, at in marked.items() if at.any() and not is_token(markers[x])[at].all()],
        }
    if ids is not None or not shown:
        return dict(inputs)
    # As in the stock models, a marker is known by its embedding. Other tokens need only be told apart.
    ids = (
        FIRST_STAND_IN
        + embeds[..., :COMPARED_WIDTH].flatten(0, 1).float().cpu().unique(dim=0, return_inverse=True)[1]
    )
    ids = ids.view(embeds.shape[:2]).to(embeds.device)
    for token in family.layout_token_ids():
        ids = ids.masked_fill(is_token(token), token)
    return {**inputs, "input_ids": ids}
