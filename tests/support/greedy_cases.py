"""A ragged batch for the greedy methods. Run under TRITON_INTERPRET=1, it saves the kernels' choices."""

import sys
from unittest.mock import patch

import torch

from vlmprune.methods import METHODS
from vlmprune.methods.selection import image_tokens
from vlmprune.methods.tokens import greedy
from vlmprune.methods.tokens.loops import fused, launcher
from vlmprune.spans import ImageSpan, Tile

GREEDY = ("divprune", "scope", "mmtok", "cdpruner", "novel")
ONE_FOR_EACH_LOOP = ("divprune", "scope", "cdpruner")
# Each row's tokens, and how many it keeps.
ROWS, SHORT_ROWS = [(70, 36), (23, 9)], [(35, 19), (11, 6)]


def evidence(tokens, width=96):
    """Tokens in clusters, as an image's are, named as the oracles name them."""
    generator = torch.Generator().manual_seed(tokens)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    v, u = (noise(7, x)[torch.arange(tokens) * 7 // tokens] + noise(tokens, x) for x in (width, 12))
    return {"v": v, "u": u, "g": noise(tokens).abs(), "z": noise(2 + tokens % 3, width)}


def as_tokens(count, v, u, g, z):
    image = ImageSpan((Tile(1, len(v)),), len(v))
    return image_tokens([image], torch.arange(len(v)), v, count, z, None, u, g)


def orders(method, group, shapes=ROWS, place=lambda x: x):
    """For each row of the batch, the tokens that it keeps, in the order of their choice."""
    rows = [as_tokens(count, **place(evidence(tokens))) for tokens, count in shapes]
    scores = METHODS[method](group=group).score_rows(rows)
    return [x.argsort(descending=True)[: row.count].tolist() for x, row in zip(scores, rows, strict=True)]


def awkward_scores(method):
    """Of tokens that span only 3 directions, of equal tokens, and of tokens with a NaN."""
    few, equal, spoilt = evidence(9, width=3), evidence(8), evidence(7)
    equal["v"][:], equal["u"][:], spoilt["v"][4, 1] = 1, 1, torch.nan
    return METHODS[method]().score_rows([as_tokens(5, **x) for x in (few, equal, spoilt)])


if __name__ == "__main__":
    with (
        patch.object(launcher, "uses_triton", lambda _: True),
        patch.multiple(greedy, host=None, batched=None),
        # The interpreter is slow, so these shrink until the short rows span several of each.
        patch.multiple(fused, PANEL=16, TILE=32, STRIP_ROWS=32, MANY_ROWS=16, LEAST_RUN=9),
    ):
        results = {("whole", method): orders(method, None, SHORT_ROWS) for method in GREEDY}
        for method in ONE_FOR_EACH_LOOP:
            results["groups", method] = orders(method, 4, SHORT_ROWS[1:])
            results["awkward", method] = awkward_scores(method)
    torch.save(results, sys.argv[1])
