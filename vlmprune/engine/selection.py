"""The token stage: asking a method which image tokens survive."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vlmprune.engine.attention import Attention
from vlmprune.errors import OptionError
from vlmprune.methods import ImageTokens, TokenMethod
from vlmprune.spans import ImageSpan, SpanMap


def rows_to_prune(method: TokenMethod, spans: SpanMap) -> list[int]:
    counts = (spans.image & spans.prompt).sum(dim=1).tolist()
    return [row for row, count in enumerate(counts) if method.survivors(count) < count]


def prompt_attention(method: TokenMethod, spans: SpanMap, attention: Attention) -> dict[int, Tensor]:
    """By row: the mean attention that each column receives from the queries that the method names."""
    new = attention.queries.shape[2]
    by_row = {}
    for row in rows_to_prune(method, spans):
        prompt = spans.prompt[row].nonzero()[:, 0]
        queries = prompt[method.scoring_queries(spans.image[row, prompt])]
        wanted = torch.zeros(1, new, dtype=torch.bool).index_fill_(1, queries, True)
        by_row[row] = attention.row(row).received(wanted)[0, :, -new:].mean(dim=0) / len(queries)
    return by_row


@torch.no_grad()
def choose_survivors(
    method: TokenMethod, spans: SpanMap, hidden: Tensor, attention: dict[int, Tensor]
) -> Tensor:
    """[batch, columns] on the CPU: the real tokens that go on to layer k."""
    kept = spans.real.clone()
    for row in rows_to_prune(method, spans):
        columns = (spans.image[row] & spans.prompt[row]).nonzero()[:, 0]
        tokens = _image_tokens(spans, row, columns, hidden[row], attention.get(row))
        ranked = _checked(method, method.score(tokens), len(tokens)).argsort(descending=True, stable=True)
        if columns[-1] == spans.prompt[row].nonzero()[-1]:  # its logits begin the answer
            last = len(columns) - 1
            ranked = torch.cat([torch.tensor([last]), ranked[ranked != last]])
        kept[row, columns[ranked[method.survivors(len(columns)) :]]] = False
    return kept


def _image_tokens(
    spans: SpanMap, row: int, columns: Tensor, hidden: Tensor, attention: Tensor | None
) -> ImageTokens:
    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts)[: len(columns)].to(hidden.device)  # later images belong to the answer

    images = spans.images[row]
    thumbnails = [image.in_thumbnail() for image in images]
    return ImageTokens(
        hidden=hidden[columns].float(),
        attention=None if attention is None else attention[columns].to(hidden.device),
        image=joined([torch.full(flags.shape, i) for i, flags in enumerate(thumbnails)]),
        thumbnail=joined(thumbnails),
        cells=joined([tile.cells() for image in images for tile in image.tiles]),
        boxes=joined([image.boxes() for image in images]),
        previous=joined(list(_previous(images))),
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
