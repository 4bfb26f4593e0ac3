"""The methods that merge, or read keys, choose and make what their definitions do from the stock model."""

import pytest
import torch
from support import baseline_oracle as slow
from support.encoder_oracle import Sources
from support.masking_oracle import MaskingOracle, assert_turn_matches
from support.registry import fits
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    decoder_of,
    generate,
    kept_positions,
    next_turn,
    prompt,
    tiny_model,
)
from support.zoo import VARIANTS, has_video_tokens, meets

from vlmprune import TokenMethod, VLMPruneError, last_report, prune

CLIP_TOWERS = (
    "llava",
    "llava-mistral",
    "llava-qwen3",
    "next-vicuna",
    "next-mistral",
    "next-video",
    "video-llava",
)
RULES = ("visionzip", "vispruner", "dart", "sparsevlm", "vidcom2")


def variants(method):
    return [x for x in VARIANTS if fits(x, method) and meets(x, method, RULES, turns=2)]


def question_of(model, conversation, row=0):
    return list(range(last_report(model).rows[row].images[-1]._span.end, len(conversation)))


def tiles_of(sources, count):
    """By the encoder's input that gradients trace them to: its tokens, and its share of the count."""
    shown = [i for i, patches in enumerate(sources.patches) if patches.any()]
    is_batch = sources.patches.ndim == 3
    tiles, given, seen = {}, 0, 0
    for i in shown:
        tiles.setdefault(int(sources.patches[i].any(dim=1).byte().argmax()) if is_batch else 0, []).append(i)
    for number, tokens in sorted(tiles.items()):
        seen += len(tokens)
        quota = int(seen * count / len(shown) + 0.5) - given
        given += quota
        yield number, tokens, quota


@pytest.mark.parametrize(
    ("variant", "positions"),
    [*((x, "original") for x in variants("visionzip")), ("llava", "compact"), ("next-vicuna", "compact")],
)
def test_visionzip(variant, positions):
    request = prompt(variant, 3, (1, 2), 4)
    sources, places = Sources(request), request.image_positions
    count = len(places) // 2
    model = prune(tiny_model(variant), "visionzip", keep=count, contextual=0.3, positions=positions)
    output = generate(model, batch(request), 3)
    made, ordered = {}, []
    for number, tokens, quota in tiles_of(sources, count):
        contextual, has_class = round(quota * 0.3), variant in CLIP_TOWERS
        dominant, others, members = slow.visionzip(
            tokens, sources.saliency, sources.keys, quota - contextual - has_class, contextual
        )
        made |= {i: lambda v, i=i: v[places[i]] for i in dominant}
        ordered += [(number > 0, 1, i) for i in dominant] + [(number > 0, 3, i) for i in members]
        for target, own in members.items():
            made[target] = lambda v, target=target, own=own: slow.zipped(v[places], target, own)
            if has_class:
                features = slow.zipped(sources.features, target, own).float()
                made[target] = lambda v, x=features: sources.projector(x)
        if has_class:
            place = next(i for i in others if i not in members)
            made[place] = lambda v, x=sources.last_states[number, 0]: sources.projector(x)
            ordered.append((number > 0, 2 if number else 0, place))
    assert kept_positions(model) == [places[i] for i in sorted(made)] and len(made) == count
    order = [i for *_, i in sorted(ordered)] if positions == "compact" else sorted(made)
    oracle = MaskingOracle(variant, 0, compact=positions == "compact")
    oracle.drop(set(places) - set(kept_positions(model)))
    oracle.rewrites[0] = slow.replacing(
        {at: made[i] for at, i in zip(kept_positions(model), order, strict=True)}
    )
    assert_turn_matches(oracle, request, output)


@pytest.mark.parametrize("variant", variants("vispruner"))
def test_vispruner(variant):
    request = prompt(variant, 3, (1, 2) if variant == "onevision" else (2, 2), 4)  # it would resample that
    sources, places = Sources(request), request.image_positions
    for count, important in [(len(places) // 3, 0.5), (3, 0.0)]:
        model = prune(tiny_model(variant), "vispruner", keep=count, important=important)
        model(**batch(request))
        assert kept_positions(model) == sorted(
            places[i]
            for _, tokens, quota in tiles_of(sources, count)
            for i in slow.vispruner(tokens, sources.saliency, sources.features, quota, important)
        )


def two_turns(model, variant, compact, follow):
    """A padded batch. `follow` makes the oracle do a turn's pruning, and returns the positions kept."""
    turns = [
        [prompt(variant, 3, (1, 2), "image", 6), prompt(variant, 2, "image", 3, seed=1)],
        [prompt(variant, 6, seed=2), prompt(variant, 1, "video", 2, seed=3)],
    ]
    oracles = [MaskingOracle(variant, 0, compact=compact) for _ in range(2)]
    inputs, output, so_far = batch(*turns[0]), None, [prompt(variant)] * 2
    for requests in turns:
        inputs = next_turn(output, inputs, *requests) if output else inputs
        output = generate(model, inputs, 3, cache=output and output[CACHE])
        for row, (oracle, request) in enumerate(zip(oracles, requests, strict=True)):
            whole, new = so_far[row] + request, [len(so_far[row]) + i for i in request.image_positions]
            assert kept_positions(model, row) == (
                new and follow(oracle, whole, new, question_of(model, whole, row))
            )
            so_far[row] = assert_turn_matches(oracle, whole, output, row)


@pytest.mark.parametrize("variant", variants("dart"))
def test_dart(variant):
    def follow(oracle, conversation, image, question):
        oracle.logits(conversation)
        normed = decoder_of(oracle.model).norm(oracle.hidden[2])
        kept = slow.dart(image, question, oracle.keys[1], normed, 13)
        oracle.drop(set(image) - set(kept), 2)
        return kept

    two_turns(prune(tiny_model(variant), "dart", keep=13), variant, False, follow)


@pytest.mark.parametrize(
    ("variant", "version", "positions"),
    [
        *((x, "v1", "original") for x in variants("sparsevlm")),
        *((x, "v2", "original") for x in ("llava", "qwen2.5-vl", "qwen3.5", "gemma3", "glm4v")),
        *((x, "v1", "compact") for x in ("llava", "idefics3")),
    ],
)
def test_sparsevlm(variant, version, positions):
    cuts = [(0, 1, 12), (1, 2, 5)]
    if variant.startswith("qwen3.5"):  # of the layers before the last, only 1 has attention
        cuts = [(1, 2, 5)]
    if variant == "gemma4":  # only its first two layers have keys
        cuts = [(0, 1, 5)]

    def follow(oracle, conversation, image, question):
        return slow.follow_sparsevlm(oracle, conversation, image, question, cuts, version == "v1")

    model = prune(tiny_model(variant), "sparsevlm", first=12, keep=5, variant=version, positions=positions)
    two_turns(model, variant, positions == "compact", follow)


@pytest.mark.newest_only
def test_sparsevlm_with_three_cuts_and_many_groups():
    request, oracle = prompt("llava", 2, *["image"] * 12, 9), MaskingOracle("llava", 0, layers=8)
    model = prune(tiny_model(layers=8), "sparsevlm", first=90, second=40, keep=4)
    output = generate(model, batch(request), 3)
    cuts, question = [(0, 1, 90), (1, 2, 40), (3, 4, 4)], question_of(model, request)
    assert kept_positions(model) == slow.follow_sparsevlm(
        oracle, request, request.image_positions, question, cuts
    )
    assert last_report(model).tokens_per_layer == tuple(11 + n for n in (192, 90, 40, 40, 4, 4, 4, 4))
    assert_turn_matches(oracle, request, output)


@pytest.mark.parametrize("variant", [x for x in variants("vidcom2") if has_video_tokens(x) or x == "llava"])
def test_vidcom2(variant):
    request, oracle = prompt(variant, 2, "video", 3), MaskingOracle(variant, 0)
    oracle.logits(request)
    model = prune(tiny_model(variant), "vidcom2", keep=0.45)
    model(**batch(request))
    frames, total = last_report(model).rows[0].images, len(request.image_positions)
    count = round(0.45 * total)
    orders, quotas = slow.vidcom2([x.positions() for x in frames], oracle.embeds, count / total)
    counts = [len(frame.kept_positions) for frame in frames]
    assert [list(x.kept_positions) for x in frames] == [
        sorted(x[:n]) for x, n in zip(orders, counts, strict=True)
    ]
    assert sum(counts) == count and all(abs(n - quota) < 1 for n, quota in zip(counts, quotas, strict=True))
    assert counts == list(map(round, quotas)) or sum(map(round, quotas)) != count


@pytest.mark.parametrize("variant", [x for x in VARIANTS if fits(x, "vispruner")])
def test_projecting_the_encoders_features_gives_the_tokens(variant):
    class Projecting(TokenMethod):
        needs = ("encoder",)

        def score(self, tokens):
            shows = tokens.layout.shows
            assert_close(tokens.project(tokens.encoder_features)[shows], tokens.hidden[shows])
            return tokens.encoder_attention

    model, inputs = prune(tiny_model(variant), Projecting()), batch(prompt(variant, 2, "image", 2))
    if variant == "granite-docling":
        with pytest.raises(VLMPruneError, match="takes only whole tiles"):
            model(**inputs)
    else:
        model(**inputs)
        assert last_report(model).image_tokens_out < last_report(model).image_tokens_in


@pytest.mark.newest_only
@pytest.mark.parametrize("method", ["visionzip", "sparsevlm"])
def test_merged_tokens_are_the_same_with_no_cache_in_chunks_and_under_a_budget(method):
    inputs = batch(prompt("llava", 2, "image", "image", 5), prompt("llava", 4, "image", 2, seed=1))
    model = prune(tiny_model(), method, keep=6)
    expected = torch.stack(generate(model, inputs, 4).logits)
    assert_close(torch.stack(generate(model, inputs, 4, use_cache=False).logits), expected)
    if method == "visionzip":
        assert_close(torch.stack(generate(model, inputs, 4, prefill_chunk_size=7).logits), expected)
    assert_close(
        torch.stack(generate(prune(model, f"{method}+h2o", keep=6, budget=60), inputs, 4).logits), expected
    )


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("variant", "per"),
    [
        ("next-vicuna", "tile"),
        ("idefics3", "tile"),
        ("mistral3", "tile"),
        ("qwen3-vl", "image"),
        ("idefics3", "image"),
    ],
)
def test_keep_can_be_for_each_image_or_tile(variant, per):
    request, oracle = prompt(variant, 3, (2, 2), 4), MaskingOracle(variant, 2)
    places = request.image_positions
    if per == "tile":
        pools = [[places[i] for i in tokens] for _, tokens, _ in tiles_of(Sources(request), 0)]
    else:
        request += prompt(variant, "image", 3, seed=1)
        pools = [places, request.image_positions[len(places) :]]
    newlines = set(request.image_positions) - {i for pool in pools for i in pool}
    for i in sorted(newlines):
        next(pool for pool in pools if i - 1 in pool).append(i)
    model = prune(tiny_model(variant), "fastv", k=2, keep=5, per=per)
    output, attention = generate(model, batch(request), 2), oracle.last_attention(request, 1)
    assert kept_positions(model) == sorted(
        i for x in pools for i in slow.falling(x, attention.__getitem__)[:5]
    )
    oracle.drop(set(request.image_positions) - set(kept_positions(model)))
    assert_turn_matches(oracle, request, output)
