"""Choosing tokens needs no model."""

from itertools import pairwise

import pytest
import torch
from support.paths import ROOT
from support.registry import TOKEN_METHODS

from vlmprune import FastV, Feather, Tile
from vlmprune.methods import METHODS
from vlmprune.methods.selection import image_tokens, select
from vlmprune.methods.tokens.base import Cut
from vlmprune.methods.tokens.lazy import States
from vlmprune.methods.tokens.sparsevlm import _made
from vlmprune.plan.plan import make_plan
from vlmprune.spans import ImageSpan

FRAMES = [ImageSpan((Tile(3, 3, start=9 * i),), 9 * i + 9, frame=i) for i in range(2)]


def tokens(count, attention=None, candidates=range(18)):
    def noise(*shape):
        return torch.rand(*shape, generator=torch.Generator().manual_seed(shape[-1]))

    n = len(candidates)
    attention = noise(n) if attention is None else torch.tensor(attention, dtype=torch.float32)
    readers = {
        "keys": lambda: noise(n, 2, 4),
        "question_keys": lambda: noise(3, 2, 4),
        "question_hidden": lambda: noise(3, 8),
        "question_attention": lambda queries: noise(2, 3, n)[:, queries],
        "image_embeddings": lambda: States(noise(18, 8), torch.arange(18)),
        "encoder_keys": lambda: noise(n, 4),
        "class_features": lambda: None,
        "final_norm": torch.clone,
    }
    given = (
        FRAMES,
        torch.tensor(candidates),
        noise(n, 8),
        count,
        noise(3, 8),
        attention,
        noise(18, 5),
        noise(18),
    )
    return image_tokens(*given, readers=readers)


@pytest.mark.parametrize("name", TOKEN_METHODS)
def test_every_method_keeps_its_count_in_order_and_changes_nothing(name):
    given = tokens(5)
    kept = select(METHODS[name](), given).tolist()
    assert kept == sorted(set(kept)) and len(kept) == 5
    assert torch.equal(given.hidden, tokens(5).hidden)
    assert select(METHODS[name](), given).tolist() == kept


def test_ties_go_to_the_earlier_token_and_the_last_can_be_forced_in():
    given = tokens(2, [1, 3, 3, 3, 0], candidates=[0, 2, 9, 11, 12])
    assert given.previous.tolist() == [-1, -1, 0, 1, -1]
    assert select(FastV(), given).tolist() == [1, 2]
    assert select(FastV(), given, keep_last=True).tolist() == [1, 4]


def test_tokens_that_a_method_spares_come_on_top_of_the_count():
    assert select(Feather(), tokens(1, range(18)), Cut(0, 2, 18, 18)).tolist() == [0, 9, 17]


@pytest.mark.parametrize(
    ("preset", "best", "average"),
    [(192, (300, 200, 110), 206.5), (128, (303, 110, 36), 145.4), (64, (66, 30, 17), 82.3)],
)
def test_sparsevlms_presets_give_its_authors_counts(preset, best, average):
    method = make_plan(None, ROOT / "configs" / f"sparsevlm-{preset}.yaml", {}).tokens
    counts = [576, method.first, method.second, method.keep]
    assert tuple(after - _made(before, after) for before, after in pairwise(counts)) == best
    assert method.cuts(32) == (3, 7, 16) and method.layer_average(576, 32) == pytest.approx(average, abs=0.06)
