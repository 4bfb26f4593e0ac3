"""VisionZip (arXiv:2412.04467)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.by_tile import ByTile
from vlmprune.methods.tokens.greedy import cosines
from vlmprune.methods.tokens.lazy import States
from vlmprune.methods.tokens.merging import group_means, survivors_with
from vlmprune.plan.options import share

OF_THE_KEPT, OF_THE_TILE = 10 / 64, 0.05  # the authors' contextual tokens, with a class token and without
CLASS, DOMINANT, CONTEXTUAL = 1, 2, 4  # in the decoder's order; a mosaic's class tokens come as 3


class _Choice(NamedTuple):
    kinds: Tensor  # [N]; 0 for a token that goes
    targets: Tensor  # [tiles * most]: the contextual tokens, padded with N
    owners: Tensor  # [N]: the place in `targets` that each is merged into, or else its length
    class_places: Tensor  # [tiles]: the token whose place each class token takes, or N
    class_features: Tensor | None


@dataclass(frozen=True, kw_only=True)
class VisionZip(TokenMethod):
    """Keep the tokens that the encoder attends to most, and merge the rest into a few more.

    Paper: [VisionZip, arXiv:2412.04467](https://arxiv.org/abs/2412.04467).

    It works within each tile, and merges each dropped token into the *contextual* token with the most similar
    key. With a CLIP encoder, tokens merge before the projector, and the class token is one of those kept. It
    ignores the question. Any newline tokens within an image are the first to be dropped.

    It differs from the authors' code in these ways:

    - They keep an equal count in each tile, without cropping its padding. Here tiles share `keep` in
      proportion to their size, unless `per="tile"`.
    - The class token takes the place of a dropped token. With `positions="compact"`, the order is theirs.
    - They have no code for SigLIP, so their one rule for an encoder without a class token is used for all
      such encoders.

    Args:
        contextual: The share of the kept tokens that are merged ones. `None` follows the authors: 10 of every
            64 with a class token, and otherwise 5% of the tile, but at most half of those kept.
    """

    reads_question = reads_attention = False
    needs = ("encoder", "encoder_keys", "class_tokens")

    contextual: float | str | None = None

    def __post_init__(self) -> None:
        if self.contextual is not None:
            self._normalise(contextual=share("contextual", self.contextual, allow_zero=True))
        super().__post_init__()

    def _contextual_counts(self, tiles: ByTile, has_class_token: bool) -> Tensor:
        if self.contextual is not None:
            return (tiles.quotas * float(self.contextual)).round().long()
        published = (tiles.quotas * OF_THE_KEPT).round() if has_class_token else tiles.sizes * OF_THE_TILE
        return published.long().clamp(min=1).minimum(tiles.quotas // 2)

    def score(self, tokens: ImageTokens) -> Tensor:
        tiles, classes = ByTile(tokens), None if self.k else tokens.class_features
        contextual = self._contextual_counts(tiles, classes is not None)
        has_class = (tiles.quotas - contextual > 1) & (classes is not None)
        dominant = tiles.quotas - contextual - has_class.long()
        is_dominant = tiles.ranked(tokens.encoder_attention).argsort(dim=1) < tiles.column(dominant)
        others = (is_dominant | ~tiles.is_real).byte().argsort(dim=1, stable=True)  # in raster order

        def every(entries: Tensor, exists: Tensor) -> Tensor:
            """The tokens at these entries of each tile's `others`."""
            found = tiles.members.gather(1, others.gather(1, upload(entries * exists, tiles.device)))
            return found.masked_fill(upload(~exists, tiles.device), len(tokens))

        stride = ((tiles.sizes - dominant) // contextual.clamp(min=1)).clamp(min=1)
        numbers = torch.arange(max(1, int(contextual.max())))
        targets = every(numbers * stride[:, None], numbers < contextual[:, None])
        class_places = every(torch.where(stride > 1, 1, contextual)[:, None], has_class[:, None])[:, 0]

        keys, is_absent = tokens.encoder_keys, targets == len(tokens)
        likeness = cosines(keys[tiles.members], keys[targets.masked_fill(is_absent, 0)])
        nearest = likeness.masked_fill_(is_absent[:, None], -2).argmax(dim=2)
        nearest += tiles.column(torch.arange(len(targets)) * len(numbers))
        owners = tiles.by_token(nearest.masked_fill(is_dominant, targets.numel()), targets.numel())

        kinds = torch.nn.functional.pad(tiles.by_token(is_dominant * DOMINANT, 0), (0, 1))
        kinds = kinds.index_fill_(0, targets.flatten(), CONTEXTUAL).index_fill_(0, class_places, CLASS)[:-1]
        owners.masked_fill_(kinds == CONTEXTUAL, targets.numel())
        features = None if classes is None else classes[upload(tiles.numbers, tiles.device)]
        tokens.shared["choice"] = _Choice(kinds, targets.flatten(), owners, class_places, features)
        return (kinds > 0) + tokens.encoder_attention.sum() * 0  # which passes a NaN on

    def merge_dropped(self, tokens: ImageTokens, kept: Tensor) -> Tensor:
        choice: _Choice = tokens.shared["choice"]
        states = tokens.states
        if choice.class_features is not None:  # they merge before the projector
            states = States(tokens.encoder_features, torch.arange(len(tokens), device=kept.device))
        # A sum of two vectors, as in the authors' code, and not an average.
        made = states.at(states.places[choice.targets.clamp(max=len(tokens) - 1)])
        made, places = made + group_means(states, choice.owners, len(made)), choice.targets
        if choice.class_features is None:
            return survivors_with(states, kept, places, made)
        made = tokens.project(torch.cat([made, choice.class_features]))
        merged = survivors_with(tokens.states, kept, torch.cat([places, choice.class_places]), made)
        is_reordered = self.positions == "compact" and self.per is None
        return merged[_published_order(tokens, choice.kinds, kept)] if is_reordered else merged


def _published_order(tokens: ImageTokens, kinds: Tensor, kept: Tensor) -> Tensor:
    """Within each image and thumbnail, by kind."""
    layout = tokens.layout
    in_mosaic = torch.isin(layout.image, layout.image[layout.thumbnail]) & ~layout.thumbnail
    parts, in_mosaic = upload(layout.image * 2 + in_mosaic, kept.device), upload(in_mosaic, kept.device)
    ranks = kinds.masked_fill(kinds == 0, DOMINANT).masked_fill_(in_mosaic & (kinds == CLASS), DOMINANT + 1)
    return (parts * (CONTEXTUAL + 1) + ranks)[kept].argsort(stable=True)
