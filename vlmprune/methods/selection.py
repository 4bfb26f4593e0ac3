"""Choosing image tokens. It needs no model, so both the engine and the vLLM plug-in can call it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.methods.tokens.base import Cut, ImageTokens, TokenMethod
from vlmprune.methods.tokens.inputs import Layout
from vlmprune.methods.tokens.lazy import States, later
from vlmprune.spans import ImageSpan, Tile, tile_numbers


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
        scores = method.checked("score", given, (len(tokens),), tokens.states.source.device, or_cpu=True)
        scores = scores.byte() if scores.dtype == torch.bool else scores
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
        raise method.nan_error("score")
    return [survives.nonzero()[:, 0] for survives in read[::2]]


def merge_rows(method: TokenMethod, rows: Sequence[tuple[ImageTokens, Tensor]]) -> list[Tensor]:
    """The new states of each prompt's kept tokens. Checking a user's method waits for the device."""
    merged = []
    for tokens, kept in rows:
        like = tokens.states.source
        given = method.merge_dropped(copy(tokens), upload(kept, like.device))
        merged.append(
            method.checked("merge_dropped", given, (len(kept), like.shape[1]), like.device).to(like)
        )
    if not method.is_builtin and not torch.stack([x.isfinite().all() for x in merged]).all():
        raise method.nan_error("merge_dropped", "NaN or infinity")
    return merged


def image_tokens(
    images: Sequence[ImageSpan],
    candidates: Tensor,
    hidden: Tensor | States,
    count: int,
    question: Tensor,
    attention: Tensor | None = None,
    features: Tensor | None = None,
    saliency: Tensor | None = None,
    *,
    cut: int = 0,
    has_tiles: bool = True,
    readers: Mapping[str, Callable[..., Any]] | None = None,
) -> ImageTokens:
    """A token method's inputs. `candidates` are indices among all the tokens of these `images`.

    `hidden` and `attention` have an entry for each candidate, and `features` and `saliency` for each token.
    `readers` make the other fields that a method may need, by name.
    """
    device = (hidden.source if isinstance(hidden, States) else hidden).device

    def on_host(parts: Callable[[], Sequence[Tensor]]) -> Callable[[], Tensor]:
        return cache(lambda: torch.cat(list(parts()))[candidates])

    def on_device(make: Callable[[], Tensor]) -> Tensor:
        return later(lambda: upload(make(), device))

    def by_tile(describe: Callable[[Tile], Tensor]) -> list[Tensor]:
        once = cache(describe)  # frames repeat their tiles
        return [once(replace(tile, start=0)) for image in images for tile in image.tiles]

    def layout() -> Layout:
        shows = boxes()[:, 2] > boxes()[:, 0]
        return Layout(image(), tile_numbers(images, has_tiles)[candidates], thumbnail(), previous, shows)

    image = on_host(lambda: [torch.full((x.tokens,), i) for i, x in enumerate(images)])
    thumbnail = on_host(lambda: [x.in_thumbnail() for x in images])
    boxes = on_host(lambda: by_tile(Tile.boxes))
    recorded = {
        name: partial(of_candidates, values, candidates, device)
        for name, values in (("encoder_features", features), ("encoder_attention", saliency))
        if values is not None
    }
    # The extra place maps -1 to -1, as it does a predecessor that is no candidate.
    places = torch.full((sum(image.tokens for image in images) + 1,), -1)
    places[candidates] = torch.arange(len(candidates))
    previous = places[torch.cat(list(_previous(images)))[candidates]]
    return ImageTokens(
        hidden=later(hidden) if isinstance(hidden, States) else hidden.float(),
        attention=None if attention is None else upload(attention, device),
        image=on_device(image),
        thumbnail=on_device(thumbnail),
        cells=on_device(on_host(lambda: by_tile(Tile.cells))),
        boxes=on_device(boxes),
        previous=on_device(lambda: previous),
        count=count,
        question=later(lambda: upload(question, device).float()),
        cut=cut,
        _readers={"layout": layout, **recorded, **(readers or {})},
    )


def of_candidates(values: Tensor, candidates: Tensor, device: torch.device) -> Tensor:
    return upload(values, device)[upload(candidates, device)].float()


def _previous(images: Sequence[ImageSpan]) -> Iterator[Tensor]:
    first = 0
    for before, image in zip([None, *images], images, strict=False):
        previous = torch.full((image.tokens,), -1)
        if before is not None and image.follows(before):
            shared = min(image.tokens, before.tokens)  # a last frame may end in a newline
            previous[:shared] = torch.arange(shared) + (first - before.tokens)
        first += image.tokens
        yield previous
