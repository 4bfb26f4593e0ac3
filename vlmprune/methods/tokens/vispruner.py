"""VisPruner (arXiv:2412.01818)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.devices import upload
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.by_tile import ByTile
from vlmprune.methods.tokens.greedy import cosines
from vlmprune.plan.options import share

REMOVED_AT_A_TIME = 8
LARGEST_TILE = 1024  # the number of rounds grows with a tile's size, and its pairs with the square of that


@dataclass(frozen=True, kw_only=True)
class VisPruner(TokenMethod):
    """Keep the tokens that the encoder attends to most, and remove duplicates from the rest.

    Paper: [VisPruner, arXiv:2412.01818](https://arxiv.org/abs/2412.01818).

    It works within each tile. The tokens that were not chosen by attention are matched in pairs, and the
    closest duplicates are removed eight at a time. It ignores the question. Any newline tokens within an
    image are the first to be dropped.

    The authors' code has a fixed count for each tile, and assumes an even number of tokens. Here tiles share
    `keep` in proportion to their size, and a tile of over 1,024 tokens is split into equal runs.

    Args:
        important: The share of the kept tokens that is chosen by attention. At 1.0 this is FasterVLM.
    """

    reads_question = reads_attention = False
    needs = ("encoder",)

    important: float | str = 0.5

    def __post_init__(self) -> None:
        self._normalise(important=share("important", self.important, allow_zero=True))
        super().__post_init__()

    def score(self, tokens: ImageTokens) -> Tensor:
        tiles = ByTile(tokens, LARGEST_TILE)
        important = (tiles.quotas.double() * float(self.important) + 1e-9).long()
        ranked, longest = tiles.ranked(tokens.encoder_attention), tiles.members.shape[1]
        kept = pad(ranked.argsort(dim=1) < tiles.column(important), (0, 1))
        if (wanted := tiles.quotas - important).any():
            places = torch.arange(longest) + important[:, None]
            places.masked_fill_(places >= tiles.sizes[:, None], longest)
            rest = pad(ranked, (0, 1), value=longest).gather(1, upload(places, tiles.device))
            likeness = pad(cosines(tokens.encoder_features[tiles.members]), (0, 1, 0, 1), value=-torch.inf)
            kept.scatter_(1, _thinned(rest, likeness, tiles.sizes - important, wanted), True)
        return (
            tiles.by_token(kept[:, :-1], False) + tokens.encoder_attention.sum() * 0
        )  # which passes a NaN on


def _thinned(lists: Tensor, likeness: Tensor, lengths: Tensor, wanted: Tensor) -> Tensor:
    """Remove duplicates from each tile's list until it is as short as wanted, for all tiles together.

    Lists are padded with the last index of `likeness`, which resembles no token. `lengths` is on the host.
    """
    tiles = torch.arange(len(lists), device=lists.device)[:, None, None]
    padding = lists.new_full((len(lists), 1), likeness.shape[1] - 1)
    lists = torch.cat([lists, padding], dim=1)
    while (lengths > wanted).any():
        first, second = lists[:, 0::2], lists[:, 1::2]
        nearest = likeness[tiles, first[:, :, None], second[:, None]].amax(dim=2)
        first = first.gather(1, nearest.argsort(dim=1, descending=True, stable=True))
        in_first = (lengths + 1) // 2
        removed = (lengths - wanted).minimum(in_first).clamp(max=REMOVED_AT_A_TIME)
        lengths, left = lengths - removed, (in_first - removed)[:, None]
        places = torch.arange(max(2, int(lengths.max())))
        sources = torch.where(places < left, places + removed[:, None], places - left + first.shape[1])
        sources.masked_fill_(places >= lengths[:, None], lists.shape[1])
        lists = torch.cat([first, second, padding], dim=1).gather(1, upload(sources, lists.device))
    return lists
