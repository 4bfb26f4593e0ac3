"""Every registered family in every batch shape, and each build of family with every registered method."""

import pytest
import torch
from support.pairwise import pairwise
from support.registry import QUANTISERS, fits, removing
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    generate,
    held_positions,
    kept_positions,
    keyed_layers,
    prompt,
    tiny_model,
)
from support.zoo import VARIANTS, meets

from vlmprune import last_report, prune
from vlmprune.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:lookm had to evict", "ignore:evs found no frames")

REQUEST = [2, (1, 2), 1, "image", 3]
# The rows before the request, the columns of padding that all rows get, and how often each row is sampled.
SHAPES = {
    "padded": ([], 3, 1),
    "beside text": ([[9]], 0, 1),
    "beside a longer row": ([[30, "image", (2, 2), 40]], 0, 1),
    "repeated": ([], 0, 2),
}


@pytest.mark.matrix
@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("variant", "method", "shape"),
    pairwise(
        VARIANTS,
        METHODS,
        SHAPES,
        allowed=lambda variant, method, _: fits(variant, method) and meets(variant, method, METHODS),
    ),
)
def test_a_row_is_pruned_as_it_is_alone(variant, method, shape):
    model, request = prune(tiny_model(variant), **removing(method)), prompt(variant, *REQUEST)
    alone = generate(model, batch(request), 3)
    kept, reason = kept_positions(model), last_report(model).reason
    # These may find nothing blank, or too few entries to pack.
    assert reason is None or METHODS[method].stage in ("vision", "auto") or method in QUANTISERS

    others, padding, samples = SHAPES[shape]
    inputs = batch(*(prompt(variant, *parts, seed=1) for parts in others), request, extra_padding=padding)
    output = generate(model, inputs, 3, do_sample=True, top_k=1, num_return_sequences=samples)
    assert kept_positions(model, -1) == kept
    assert_close(torch.stack(output.logits)[:, -1], torch.stack(alone.logits)[:, 0])
    for number, expected in keyed_layers(alone[CACHE]).items():
        assert held_positions(output[CACHE].layers[number], -1) == held_positions(expected)
