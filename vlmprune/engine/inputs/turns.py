"""The sets of image tokens that a token method chooses among, each with the prompt that may guide it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from vlmprune.methods.tokens.base import TokenMethod
from vlmprune.spans import ImageSpan, SpanMap, tile_numbers


@dataclass(frozen=True, eq=False)
class PromptTurn:
    """A row's prompt, or a later one of a labelled dialogue. Masks are [columns], on the CPU."""

    row: int
    prompt: Tensor
    numbers: slice  # its images, among the row's
    images: tuple[ImageSpan, ...]
    is_image: Tensor  # all the tokens of those images

    def question(self, spans: SpanMap) -> Tensor:
        """The columns of its text after the last image, or else of all its text."""
        text, positions = self.prompt & ~spans.image[self.row], spans.positions[self.row]
        for image in self.images:
            text = text & ((positions < image.start) | (positions >= image.end))
        after = text & (positions >= self.images[-1].end)
        return (after if after.any() else text).nonzero()[:, 0]


@dataclass(frozen=True, eq=False)
class Pool:
    """Image tokens that share one `keep`."""

    turn: PromptTurn
    members: Tensor  # [columns]
    sized: TokenMethod  # the method, with that `keep`


def prompt_turns(spans: SpanMap, method: TokenMethod, with_later: bool) -> Iterator[PromptTurn]:
    for row, images in enumerate(spans.images):
        if not images:
            continue
        end = int(spans.positions[row].masked_fill(~spans.prompt[row], -1).max())
        if first := sum(image.start <= end for image in images):
            yield _turn(spans, row, spans.prompt[row], slice(0, first))
        if with_later and first < len(images):
            yield from _later_turns(spans, row, first, method.reads_question is False)


def _later_turns(spans: SpanMap, row: int, first: int, needs_no_question: bool) -> Iterator[PromptTurn]:
    """Each runs from one answer to the next."""
    if spans.labelled is None:
        return
    images, positions = spans.images[row], spans.positions[row]
    labelled = torch.cat([torch.tensor([-1]), positions[spans.labelled[row]], positions.max()[None] + 1])

    def next_label(number: int) -> int:
        tile = images[number].tiles[-1]
        return int(labelled[labelled >= tile.start + tile.tokens][0])

    for stop, group in groupby(range(first, len(images)), next_label):
        own = list(group)
        start = int(labelled[labelled < images[own[0]].start][-1]) + 1
        has_question = stop > images[own[-1]].end and not ((labelled >= start) & (labelled < stop)).any()
        if has_question or needs_no_question:
            yield _turn(spans, row, (positions >= start) & (positions < stop), slice(own[0], own[-1] + 1))


def _turn(spans: SpanMap, row: int, prompt: Tensor, numbers: slice) -> PromptTurn:
    images, positions = spans.images[row][numbers], spans.positions[row]
    within = (positions >= images[0].start) & (positions < images[-1].end)
    return PromptTurn(row, prompt, numbers, images, spans.image[row] & within)


def pools_of(
    turn: PromptTurn, method: TokenMethod, has_tiles: bool, printed: Mapping[ImageSpan, float]
) -> list[Pool]:
    """`printed` has the share of print in each of the row's images, if the method follows that."""
    if method.per is None and not method.follows_print:
        return [Pool(turn, turn.is_image & turn.prompt, method)]
    shares = [printed.get(image) for image in turn.images]
    images = tile_numbers(turn.images, False)
    own = tile_numbers(turn.images, has_tiles and method.per == "tile")
    if method.per is None:  # images without print share one keep, and none can take a page's
        own = torch.tensor([i if x else shares.index(x) for i, x in enumerate(shares)])[images]
    numbers = torch.full(turn.prompt.shape, -1)
    numbers[turn.is_image] = own
    return [
        Pool(turn, (numbers == x) & turn.prompt, method.for_print(shares[images[own == x][0]]))
        for x in own.unique()
    ]
