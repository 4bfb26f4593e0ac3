"""Choosing image tokens. It needs no model, so any host can call it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.tokens.base import Cut, ImageTokens, TokenMethod
from vlmprune.spans import ImageSpan


@torch.no_grad()
def select(
    method: TokenMethod, tokens: ImageTokens, cut: Cut | None = None, keep_last: bool = False
) -> Tensor:
    """The indices of the `tokens` that survive, in order, on the CPU.

    `cut` says which of the method's cuts this is, if it has several. With `keep_last`, the last token is one
    of the `tokens.count` survivors whatever its score.
    """
    ranked = _checked(method, method.score(tokens), len(tokens)).argsort(descending=True, stable=True)
    if keep_last:
        last = len(tokens) - 1
        ranked = torch.cat([torch.tensor([last]), ranked[ranked != last]])
    survives = torch.zeros(len(tokens), dtype=torch.bool).index_fill_(0, ranked[: tokens.count], True)
    spared = method.spared(tokens, cut or Cut(0, 1, len(tokens), len(tokens)))
    return (survives if spared is None else survives | spared.cpu()).nonzero()[:, 0]


def image_tokens(
    images: Sequence[ImageSpan],
    candidates: Tensor,
    hidden: Tensor,
    count: int,
    question: Tensor,
    attention: Tensor | None = None,
    features: Tensor | None = None,
    saliency: Tensor | None = None,
) -> ImageTokens:
    """A token method's inputs. `candidates` are indices among all the tokens of these `images`.

    `hidden` and `attention` have an entry for each candidate, and `features` and `saliency` for each token.
    """
    device = hidden.device

    def of_candidates(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)).to(device)[candidates]

    thumbnails = [image.in_thumbnail() for image in images]
    shapes = [replace(tile, start=0) for image in images for tile in image.tiles]  # frames repeat theirs
    firsts = [shapes.index(shape) for shape in shapes]
    geometry = {i: (shapes[i].cells(), shapes[i].boxes()) for i in set(firsts)}
    # The extra place maps -1 to -1, as it does a predecessor that is no candidate.
    places = torch.full((sum(image.tokens for image in images) + 1,), -1)
    places[candidates] = torch.arange(len(candidates))
    return ImageTokens(
        hidden=hidden.float(),
        attention=None if attention is None else attention.to(device),
        image=of_candidates([torch.full(flags.shape, i) for i, flags in enumerate(thumbnails)]),
        thumbnail=of_candidates(thumbnails),
        cells=of_candidates([geometry[i][0] for i in firsts]),
        boxes=of_candidates([geometry[i][1] for i in firsts]),
        previous=of_candidates([places[previous] for previous in _previous(images)]),
        count=count,
        question=question.to(device, torch.float32),
        _features=None if features is None else features.to(device)[candidates].float(),
        _saliency=None if saliency is None else saliency.to(device)[candidates].float(),
    )


def _previous(images: Sequence[ImageSpan]) -> Iterator[Tensor]:
    first = 0
    for before, image in zip([None, *images], images, strict=False):
        previous = torch.full((image.tokens,), -1)
        if before is not None and image.follows(before):
            shared = min(image.tokens, before.tokens)  # a last frame may end in a newline
            previous[:shared] = torch.arange(shared) + (first - before.tokens)
        first += image.tokens
        yield previous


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
