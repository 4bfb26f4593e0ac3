"""Choosing image tokens. It needs no model, so any host can call it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.tokens.base import Cut, ImageTokens, TokenMethod
from vlmprune.methods.tokens.lazy import States, later, upload
from vlmprune.spans import ImageSpan, Tile


def select(
    method: TokenMethod, tokens: ImageTokens, cut: Cut | None = None, keep_last: bool = False
) -> Tensor:
    """The indices of the `tokens` that survive, in order, on the CPU.

    `cut` says which of the method's cuts this is, if it has several. With `keep_last`, the last token is one
    of the `tokens.count` survivors whatever its score.
    """
    return select_rows(method, [(tokens, cut or Cut(0, 1, len(tokens), len(tokens)), keep_last)])[0]


@torch.no_grad()
def select_rows(method: TokenMethod, rows: Sequence[tuple[ImageTokens, Cut, bool]]) -> list[Tensor]:
    """`select` for each prompt of a batch, with one read from the device for them all."""
    flags = []
    for (tokens, cut, keep_last), given in zip(rows, method.score_rows([x[0] for x in rows]), strict=True):
        scores = _checked(method, given, len(tokens))
        ranked = scores[: len(tokens) - keep_last].argsort(descending=True, stable=True)
        survives = torch.zeros_like(scores, dtype=torch.bool)
        survives.index_fill_(0, ranked[: tokens.count - keep_last], True)
        if keep_last:
            survives[-1:].fill_(True)
        if (spared := method.spared(tokens, cut)) is not None:
            survives |= upload(spared, survives.device)
        flags += [survives, scores.isnan().any()[None]]
    read = torch.cat([upload(x, flags[0].device) for x in flags]).cpu().split([len(x) for x in flags])
    if any(read[1::2]):
        raise OptionError(
            f"{type(method).__name__}.score returned NaN; "
            "if the model overflows in float16, use bfloat16 or float32"
        )
    return [survives.nonzero()[:, 0] for survives in read[::2]]


def image_tokens(
    images: Sequence[ImageSpan],
    candidates: Tensor,
    hidden: Tensor | States,
    count: int,
    question: Tensor,
    attention: Tensor | None = None,
    features: Tensor | None = None,
    saliency: Tensor | None = None,
) -> ImageTokens:
    """A token method's inputs. `candidates` are indices among all the tokens of these `images`.

    `hidden` and `attention` have an entry for each candidate, and `features` and `saliency` for each token.
    """
    device = (hidden.source if isinstance(hidden, States) else hidden).device

    def of_candidates(parts: Callable[[], Sequence[Tensor]]) -> Tensor:
        return later(lambda: upload(torch.cat(list(parts()))[candidates], device))

    def by_tile(describe: Callable[[Tile], Tensor]) -> list[Tensor]:
        once = cache(describe)  # frames repeat their tiles
        return [once(replace(tile, start=0)) for image in images for tile in image.tiles]

    def recorded(values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        return later(lambda: upload(values, device)[upload(candidates, device)].float())

    # The extra place maps -1 to -1, as it does a predecessor that is no candidate.
    places = torch.full((sum(image.tokens for image in images) + 1,), -1)
    places[candidates] = torch.arange(len(candidates))
    previous = places[torch.cat(list(_previous(images)))[candidates]]
    return ImageTokens(
        hidden=later(hidden) if isinstance(hidden, States) else hidden.float(),
        attention=None if attention is None else upload(attention, device),
        image=of_candidates(lambda: [torch.full((image.tokens,), i) for i, image in enumerate(images)]),
        thumbnail=of_candidates(lambda: [image.in_thumbnail() for image in images]),
        cells=of_candidates(lambda: by_tile(Tile.cells)),
        boxes=of_candidates(lambda: by_tile(Tile.boxes)),
        previous=later(lambda: upload(previous, device)),
        count=count,
        question=later(lambda: upload(question, device).float()),
        _features=recorded(features),
        _saliency=recorded(saliency),
        _has_previous=bool((previous >= 0).any()),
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
    return scores.byte() if scores.dtype == torch.bool else scores
