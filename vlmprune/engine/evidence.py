"""What a token method is shown of one row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vlmprune.methods import ImageTokens
from vlmprune.spans import ImageSpan

if TYPE_CHECKING:
    from vlmprune.engine.call import Call


def image_tokens(
    call: Call, row: int, columns: Tensor, count: int, hidden: Tensor, attention: Tensor | None
) -> ImageTokens:
    """The tokens in these `columns`, of which `count` will survive."""
    spans, device = call.spans, hidden.device
    images, numbers = spans.images[row], (spans.image[row].cumsum(dim=0) - 1)[columns]

    def joined(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)).to(device)[numbers]

    def traced(name: str) -> Tensor | None:
        parts = [getattr(trace, name) for trace in call.traces[row]]
        return joined(parts).float() if parts and parts[0] is not None else None

    thumbnails = [image.in_thumbnail() for image in images]
    # The last place answers for -1, so that a token whose predecessor is gone has none.
    places = torch.full((sum(image.tokens for image in images) + 1,), -1)
    places[numbers] = torch.arange(len(numbers))
    return ImageTokens(
        hidden=hidden[columns].float(),
        attention=None if attention is None else attention.to(device),
        image=joined([torch.full(flags.shape, i) for i, flags in enumerate(thumbnails)]),
        thumbnail=joined(thumbnails),
        cells=joined([tile.cells() for image in images for tile in image.tiles]),
        boxes=joined([image.boxes() for image in images]),
        previous=joined([places[previous] for previous in _previous(images)]),
        count=count,
        question=call.embeds[row, _question(call, row)].to(device, torch.float32),
        _features=traced("features"),
        _saliency=traced("saliency"),
    )


def _question(call: Call, row: int) -> Tensor:
    """The columns of the text after the last image, or else of all text outside the images."""
    spans = call.spans
    text, positions = spans.prompt[row] & ~spans.image[row], spans.positions[row]
    prompt_end = positions[spans.prompt[row]].max()
    images = [image for image in spans.images[row] if image.start <= prompt_end]
    for image in images:
        text = text & ((positions < image.start) | (positions >= image.end))
    after = text & (positions >= images[-1].end)
    return (after if after.any() else text).nonzero()[:, 0]


def _previous(images: Sequence[ImageSpan]) -> Iterator[Tensor]:
    first = 0
    for before, image in zip([None, *images], images, strict=False):
        previous = torch.full((image.tokens,), -1)
        if before is not None and image.follows(before):
            shared = min(image.tokens, before.tokens)  # a last frame may end in a newline
            previous[:shared] = torch.arange(shared) + (first - before.tokens)
        first += image.tokens
        yield previous
