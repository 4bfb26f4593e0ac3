"""Gathering a token method's inputs. What it does not read is never computed.

A method's inputs may outlive their pass, so no reader here holds the context.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlmprune.devices import upload
from vlmprune.engine.attention.scores import Attention
from vlmprune.engine.inputs.context import Context
from vlmprune.engine.inputs.turns import PromptTurn
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.errors import UnsupportedError
from vlmprune.methods.selection import image_tokens, of_candidates
from vlmprune.methods.tokens.inputs import ImageTokens
from vlmprune.methods.tokens.lazy import States

Readers = dict[str, Callable[..., Any]]
FINAL_NORMS = ("norm", "final_layernorm")


@dataclass(frozen=True)
class Observed:
    """What one turn left in the layer that a cut reads."""

    candidates: Tensor  # their columns
    mass: Tensor  # by candidate
    columns: Tensor  # of each token that the layer ran; -1 for padding
    attention: Attention | None  # if the method needs the keys
    turn: Callable[[Tensor, Tensor], Tensor] | None


def method_inputs(
    context: Context,
    turn: PromptTurn,
    columns: Tensor,
    hidden: Tensor,
    count: int,
    cut: int,
    observed: Observed | None,
) -> ImageTokens:
    """For the candidates in these `columns`. `hidden` has the input's columns."""
    method, family, device = context.plan.tokens, context.request.family, hidden.device
    assert method is not None
    embeds, hidden = context.embeds[turn.row].detach(), hidden[turn.row]
    question, candidates = turn.question(context.spans), (turn.is_image.cumsum(dim=0) - 1)[columns]
    every = (turn.is_image & context.encoded[turn.row]).nonzero()[:, 0]
    readers: Readers = {
        "question_hidden": partial(of_candidates, hidden, question, device),
        "image_embeddings": lambda: States(upload(embeds, device), upload(every, device)),
        "final_norm": partial(_final_norm, context.decoder),
    }
    if method.reads_encoder:
        outputs = context.encoder_outputs[turn.row][turn.numbers]
        readers |= encoder_readers(outputs, candidates, device, method.needs)
        readers["project"] = partial(projected, family.project, embeds)
    mass = None
    if observed is not None:
        is_all = len(columns) == len(observed.candidates)
        places = None if is_all else torch.searchsorted(observed.candidates, columns)
        mass = observed.mass if places is None else observed.mass[upload(places, observed.mass.device)]
        readers |= _of_the_layer(observed, columns, question, device)
    return image_tokens(
        turn.images,
        candidates,
        States(hidden, upload(columns, device)),
        count,
        embeds[upload(question, embeds.device)],
        mass,
        cut=cut,
        has_tiles=family.encodes_tiles,
        readers=readers,
    )


def encoder_readers(
    outputs: Sequence[EncoderOutput], candidates: Tensor, device: torch.device, needs: Any
) -> Readers:
    def by_token(field: str) -> Tensor:
        return of_candidates(torch.cat([getattr(x, field) for x in outputs]), candidates, device)

    def class_features() -> Tensor | None:
        parts = [x.class_features for x in outputs if x.class_features is not None]
        return upload(torch.cat(parts), device).float() if len(parts) == len(outputs) else None

    readers: Readers = {
        "encoder_attention": partial(by_token, "saliency"),
        "encoder_features": partial(by_token, "features"),
    }
    if "encoder_keys" in needs:
        readers["encoder_keys"] = partial(by_token, "keys")
    if "class_tokens" in needs:
        readers["class_features"] = class_features
    return readers


def _of_the_layer(observed: Observed, columns: Tensor, question: Tensor, device: torch.device) -> Readers:
    attention, turn = observed.attention, observed.turn
    if attention is None or turn is None:
        return {}
    new_keys = attention.keys.detach()[0, :, -len(observed.columns) :]

    def places(wanted: Tensor) -> Tensor:
        return upload(torch.isin(observed.columns, wanted).nonzero()[:, 0], new_keys.device)

    def keys(wanted: Tensor) -> Tensor:
        return upload(new_keys[:, places(wanted)].transpose(0, 1), device)

    def rope(wanted: Tensor) -> Tensor:
        ones = torch.ones(1, len(wanted), new_keys.shape[2], device=new_keys.device)
        return upload(turn(ones, places(wanted))[0], device)

    def question_attention(queries: slice) -> Tensor:
        return upload(attention.probabilities(places(question[queries]))[:, :, places(columns)], device)

    return {
        "keys": partial(keys, columns),
        "question_keys": partial(keys, question),
        "rope": partial(rope, columns),
        "question_rope": partial(rope, question),
        "question_attention": question_attention,
    }


def _final_norm(decoder: nn.Module, hidden: Tensor) -> Tensor:
    norm = next((getattr(decoder, x) for x in FINAL_NORMS if hasattr(decoder, x)), None)
    if norm is None:
        raise UnsupportedError(f"this method needs the final norm, and {type(decoder).__name__} has no norm")
    normed: Tensor = norm(hidden.to(next((x.dtype for x in norm.parameters()), hidden.dtype)))
    return normed.to(hidden)


def projected(project: Callable[[Tensor], Tensor], like: Tensor, features: Tensor) -> Tensor:
    return project(features.to(like.dtype)).to(features)
