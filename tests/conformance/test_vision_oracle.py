"""The vision stage equals the stock encoder with merged patches averaged, and skipped tiles masked."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from support.dropping_oracle import shown
from support.encoder_oracle import Sources, averaging, stacks_of, token_merging
from support.masking_oracle import MaskingOracle, assert_turn_matches
from support.registry import fits
from support.scenes import squares_of
from support.tiny import CACHE, assert_close, batch, generate, kept_positions, next_turn, prompt, tiny_model
from support.zoo import FAMILIES, VARIANTS

from vlmprune import Ink, VLMPruneError, image_prefix, last_report, prune, unprune

SQUARED = [x for x in VARIANTS if fits(x, "tome")]
TILED = ["idefics3", "smolvlm", "next-vicuna", "next-mistral", "next-video", "onevision", "internvl"]
TILED += [x for x in VARIANTS if x == "granite-docling"]


def printed(variant, *parts, blank=None, seed=0):
    """A prompt whose squares are white, with dots in a band of their own width; square `blank` has none."""
    request, generator = prompt(variant, *parts, seed=seed), torch.Generator().manual_seed(seed)
    for number, square in enumerate(squares_of(request)):
        square.fill_(1).add_(0.01 * torch.randn(square.shape, generator=generator))
        if number != blank:
            for top in range(0, 32, 4):
                for left in range(0, 8 * (1 + number % 2), 4):
                    square[:, top : top + 2, left : left + 2] = -1
    return request


@pytest.mark.parametrize("variant", SQUARED)
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_tome(variant, backend):
    model, oracle = (tiny_model(variant, x, encoder_layers=4) for x in (backend, "eager"))
    request = prompt(variant, 3, (1, 2), 2, "video", 3)
    output = generate(prune(model, "tome", patches=13 / 16), batch(request), 3)
    patches = 64 if variant in ("idefics3", "smolvlm", "internvl", "gemma3", "granite-docling") else 16
    masking = MaskingOracle(variant, 0, encoder_layers=4)
    with averaging(masking.model, token_merging(patches // 8)):
        assert_turn_matches(masking, request, output)
    assert not torch.allclose(output.logits[0], oracle(**batch(request)).logits[:, -1], atol=1e-3)
    encoder = last_report(model).encoder
    saved = encoder.patches_in - encoder.patches_layer_average
    assert saved == pytest.approx(encoder.tiles_in * patches * 3 / 16)


@dataclass(frozen=True, kw_only=True)
class WatchedInk(Ink):
    made: list = field(default_factory=list, init=False)

    def groups(self, patches):
        self.made.append(super().groups(patches))
        return self.made[-1]


@pytest.mark.parametrize("variant", SQUARED)
def test_ink_merges_blank_patches_and_no_others(variant):
    method, request = WatchedInk(blank=0.3), printed(variant, 3, (1, 2), 2, "image", 3)
    model, given = prune(tiny_model(variant), method), []
    stacks_of(model)[-1][0].mlp.register_forward_pre_hook(
        lambda _, args: given.append(args[0][..., 0].numel())
    )
    output = generate(model, batch(request), 3)
    (made,) = (x.index for x in method.made)
    groups = [[(row == x).nonzero()[:, 0].tolist() for x in row.unique()] for row in made]
    side = math.isqrt(made.shape[1])
    first = made.shape[1] - side**2
    for number, own in enumerate(groups):
        marked = [
            *range(first),
            *(first + i for i in range(side**2) if i % side < side * (1 + number % 2) / 4),
        ]
        assert all([i] in own for i in marked)
        merged = len(marked) + math.ceil(0.3 * (made.shape[1] - len(marked)))
        assert len(own) == merged
    assert given == [sum(map(len, groups))] == [round(last_report(model).encoder.patches_layer_average)]
    oracle = MaskingOracle(variant, 0)
    with averaging(oracle.model, lambda layer, square, *_: groups[square]):
        assert_turn_matches(oracle, request, output)


def tokens_from(request, squares):
    is_from = Sources(request).patches[:, squares].flatten(1).any(dim=1)
    return {position for position, found in zip(request.image_positions, is_from, strict=True) if found}


@pytest.mark.parametrize("variant", TILED)
def test_tiles_leaves_out_a_blank_tile_and_its_tokens(variant):
    request = printed(variant, 3, (1, 2), 4, blank=1)
    model, given = prune(tiny_model(variant), "tiles"), []
    stacks_of(model)[0][0].mlp.register_forward_pre_hook(lambda _, args: given.append(len(args[0])))
    output = generate(model, batch(request), 3)
    oracle = MaskingOracle(variant, 0)
    oracle.drop(tokens_from(request, [1]))
    assert oracle.dropped == set(request.image_positions) - set(kept_positions(model)) != set()
    assert_turn_matches(oracle, request, output)
    encoder = last_report(model).encoder
    assert (encoder.tiles_in, encoder.tiles_encoded, given) == (3, 2, [2])


@pytest.mark.parametrize(("share", "kept"), [(0, [4]), (0.5, [0, 2, 4]), (1.0, [0, 1, 2, 3, 4])])
def test_a_photograph_keeps_its_thumbnail_and_its_most_detailed_tiles(share, kept):
    request = prompt("idefics3", 2, (2, 2), 3)
    for square, strength in zip(request.tiles, [1, 0.5, 0.9, 0.6], strict=False):
        square *= strength
    model = prune(tiny_model("idefics3"), "tiles", photo_tiles=share)
    model(**batch(request))
    report = last_report(model)
    assert report.rows[0].images[0].kept_indices == tuple(16 * tile + i for tile in kept for i in range(16))
    assert (report.reason is None) == (share < 1)


def test_a_tile_with_only_faint_print_is_encoded():
    request = printed("idefics3", 2, (1, 2), 3)
    request.tiles[1].clamp_(min=0.8)
    model = prune(tiny_model("idefics3"), "tiles")
    model(**batch(request))
    assert last_report(model).encoder.tiles_encoded == 3


@pytest.mark.parametrize(("patches", "falls_short"), [(0.8, False), (0.3, True)])
def test_tome_says_when_it_cannot_merge_enough(patches, falls_short):
    model = prune(tiny_model(), "tome", patches=patches)
    model(**batch(prompt("llava", 2, "image", 3)))
    assert ("out of this encoder's reach" in str(last_report(model))) == falls_short


def test_ink_leaves_whole_a_thumbnail_that_stands_for_a_photograph():
    request = prompt("idefics3", 2, (1, 2), 3)
    request.tiles[-1][:, :16] = 0
    model = prune(tiny_model("idefics3"), "ink")
    model(**batch(request))
    assert last_report(model).encoder.patches_layer_average == 64


@pytest.mark.parametrize("variant", ["idefics3", "onevision"])
def test_tiles_then_fastv(variant):
    request = printed(variant, 3, (1, 2), 4, blank=1)
    model = prune(tiny_model(variant), "tiles+fastv", k=2, keep=9)
    output, oracle = generate(model, batch(request), 3), MaskingOracle(variant, 0)
    oracle.drop(tokens_from(request, [1]))
    left, scores = set(request.image_positions) - oracle.dropped, oracle.last_attention(request, 1)
    assert kept_positions(model) == sorted(sorted(left, key=lambda i: -scores[i])[:9])
    oracle.drop(left - set(kept_positions(model)), 2)
    assert_turn_matches(oracle, request, output)


@pytest.mark.parametrize("variant", ["llava", "idefics3", "next-vicuna", "internvl", "gemma3"])
@pytest.mark.parametrize("plan", ["ink+scope+snapkv", "tome+pyramiddrop+h2o", "auto+focus"])
def test_all_stages_give_each_row_of_a_batch_its_solo_answer_over_two_turns(variant, plan):
    model = prune(tiny_model(variant), plan, budget=18)
    firsts = [printed(variant, 3, (1, 2), 4, blank=1), prompt(variant, 7), prompt(variant, (2, 1), 2, seed=1)]
    seconds = [
        prompt(variant, 3, seed=2),
        printed(variant, 1, (1, 2), 2, seed=3),
        printed(variant, "image", 2),
    ]

    def run(rows):
        inputs = batch(*(firsts[i] for i in rows))
        one = generate(model, inputs, 3)
        two = generate(model, next_turn(one, inputs, *(seconds[i] for i in rows)), 3, cache=one[CACHE])
        return torch.stack(one.logits + two.logits, dim=1)

    assert_close(run(range(3)), torch.cat([run([row]) for row in range(3)]))


@pytest.mark.parametrize("variant", FAMILIES)
def test_forward_beams_chunks_and_a_prefix_agree(variant):
    model, inputs = prune(tiny_model(variant), "ink"), batch(printed(variant, 3, (1, 2), 4, blank=1))
    expected = model(**inputs).logits[:, -1]
    assert_close(generate(model, inputs, 1, num_beams=2).logits[0], expected.expand(2, -1))
    assert_close(generate(model, inputs, 1, prefill_chunk_size=9).logits[0], expected)
    assert_close(generate(model, inputs, 1, cache=image_prefix(model, **inputs)).logits[0], expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_auto_follows_its_dial_and_leaves_no_trace(variant):
    model = tiny_model(variant)
    page = np.random.default_rng(0).integers(250, 256, (48, 48, 3), dtype=np.uint8)
    page[:4, :4] = 0
    inputs = batch(printed(variant, 3, (1, 2), 4) if variant in SQUARED else shown(variant, 3, page, 4))
    stock, work, noted = model(**inputs).logits, [], []
    for effort in (0.25, 0.5, 0.75, 1.0):
        logits, report = prune(model, "auto", effort=effort)(**inputs).logits, last_report(model)
        encoder, tokens = report.encoder, report.image_tokens_out / report.image_tokens_in
        work.append(tokens * (encoder.patches_layer_average / encoder.patches_in if encoder else 1))
        noted.append("we have not measured it" in str(report))
    assert work == sorted(set(work))
    assert torch.equal(logits, stock) and report.reason
    assert noted == [True] * 3 + [False]
    prune(model, "mmtok" if fits(variant, "mmtok") else "novel")(**inputs)
    assert torch.equal(unprune(model)(**inputs).logits, stock)
    assert not any("forward" in vars(x) or x._forward_pre_hooks for x in model.modules())


@pytest.mark.parametrize(
    ("variant", "plan", "message"),
    [
        ("qwen2-vl", "tome", "longest_edge instead"),
        ("qwen3-vl", "tiles", "use pixelprune or ink"),
        ("llava", "tiles", "make no tiles"),
        ("idefics3", "ink+tome", "same stage"),
        ("idefics3", "auto+fastv", "only by a cache method"),
    ],
)
def test_plans_that_do_not_fit(variant, plan, message):
    with pytest.raises(VLMPruneError, match=message):
        prune(tiny_model(variant), plan)


def test_ready_made_features_are_refused():
    model, inputs = tiny_model("idefics3"), batch(prompt("idefics3", 2, "image", 2))
    features = model.model.get_image_features(inputs.pop("pixel_values")).pooler_output
    with pytest.raises(VLMPruneError, match="pass the pixels"):
        prune(model, "ink")(**inputs, image_hidden_states=features)
