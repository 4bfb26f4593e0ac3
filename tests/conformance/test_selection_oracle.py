"""Each token method chooses what its definition does, from what the stock model computes."""

import pytest
import torch
from support import selection_oracle
from support.encoder_oracle import Sources
from support.masking_oracle import MaskingOracle, assert_turn_matches
from support.registry import TOKEN_METHODS, fits
from support.tiny import CACHE, assert_close, batch, generate, kept_positions, next_turn, prompt, tiny_model
from support.zoo import FAMILIES, VARIANTS, has_video_tokens

from vlmprune import VLMPruneError, last_report, prune
from vlmprune.methods import METHODS

GREEDY = [(name, {}) for name in ("divprune", "scope", "mmtok", "cdpruner", "novel")]
VARIATIONS = [
    ("scope", {"saliency": "none"}),
    ("cdpruner", {"relevance": "opposite"}),
    ("mmtok", {"text_temperature": 0.5}),
]
VISUALS = [(x, (1, 2)) for x in VARIANTS] + [(x, "video") for x in VARIANTS if has_video_tokens(x)]
QUESTION, COUNT = 5, 7


@pytest.mark.parametrize(("variant", "visual"), VISUALS)
def test_greedy_methods(variant, visual):
    request, model, oracle = (
        prompt(variant, 3, visual, QUESTION),
        tiny_model(variant),
        MaskingOracle(variant, 0),
    )
    sources, positions = Sources(request), request.image_positions
    embeds = sources.embeds.double()
    for method, options in GREEDY + VARIATIONS * (variant in FAMILIES):
        if not fits(variant, method):  # it reads an encoder, and there is none
            continue
        output = generate(prune(model, method, keep=COUNT, **options), batch(request), 2)
        question = embeds[last_report(model).rows[0].images[-1]._span.end :]
        assert len(question) in (QUESTION, QUESTION + 1, QUESTION + 2)  # a closing marker may count as text
        kept = [positions.index(i) for i in kept_positions(model)]
        evidence = {"v": embeds[positions], "u": sources.features, "g": sources.saliency, "z": question}
        gains = getattr(selection_oracle, method)(**evidence, **options)
        assert kept == selection_oracle.greedy(gains, COUNT, kept), method
        oracle.dropped = set(positions) - set(kept_positions(model))
        assert_turn_matches(oracle, request, output)


@pytest.mark.parametrize("method", ["scope", "mmtok", "novel"])
@pytest.mark.newest_only
def test_a_long_run_of_choices(method):
    request, model = prompt("llava", 3, *["image"] * 8, QUESTION), tiny_model()
    sources, positions = Sources(request), request.image_positions
    prune(model, method, keep=60)(**batch(request))
    kept, embeds = [positions.index(i) for i in kept_positions(model)], sources.embeds.double()
    evidence = {"v": embeds[positions], "u": sources.features, "g": sources.saliency, "z": embeds[-QUESTION:]}
    assert kept == selection_oracle.greedy(getattr(selection_oracle, method)(**evidence), 60, kept)


def best(positions, scores, count):
    return sorted(sorted(positions, key=lambda i: -scores[positions.index(i)])[:count])


def pyramiddrop(oracle, conversation, left, report):
    total, cuts = len(left), [(1, 0.5), (2, 0.25), (3, 0.125)]
    if conversation.variant.startswith("qwen3.5"):  # of the layers before the last, only 1 has attention
        cuts = [(2, 0.125)]
    if conversation.variant == "gemma4":  # only its first two layers have keys
        cuts = [(1, 0.125)]
    for layer, share in cuts:
        scores = oracle.last_attention(conversation, layer - 1)[left]
        kept = best(left, scores, round(total * share))
        oracle.drop(set(left) - set(kept), layer)
        left = kept
    return left


def feather(oracle, conversation, left, report):
    cells = [
        (x, y) for image in report.images for tile in image._span.tiles for x, y in tile.cells().tolist()
    ]
    shows = [bool(box[2] > box[0]) for image in report.images for box in image._span.boxes()]
    grid = [i for i, (x, y), shown in zip(left, cells, shows, strict=True) if shown and x % 3 == y % 3 == 0]
    cuts, at_once = [(1, 0.3, grid), (2, 0.09, [])], (0.3 + 0.7 / 9) * 0.09
    if conversation.variant.startswith("qwen3.5") or conversation.variant == "gemma4":
        cuts = [(1 if conversation.variant == "gemma4" else 2, at_once, [])]
    for layer, share, also in cuts:
        scores = oracle.last_attention_without_rope(conversation, layer - 1, left)
        kept = sorted({*best(left, scores, max(1, round(len(left) * share))), *also})
        oracle.drop(set(left) - set(kept), layer)
        left = kept
    return left


@pytest.mark.parametrize(
    ("variant", "backend", "positions"),
    [(x, "sdpa", "original") for x in VARIANTS] + [(x, "eager", "compact") for x in [*FAMILIES, "gemma3"]],
)
@pytest.mark.parametrize("rule", [pyramiddrop, feather])
@pytest.mark.newest_only
def test_several_cuts_in_a_padded_batch_over_two_turns(variant, backend, positions, rule):
    model = prune(tiny_model(variant, backend), rule.__name__, positions=positions)
    turns = [
        [prompt(variant, 3, (1, 2), "image", 4), prompt(variant, 2, "image", 3, seed=1)],
        [prompt(variant, 6, seed=2), prompt(variant, 1, "video", 2, seed=3)],
    ]
    oracles = [MaskingOracle(variant, 1, compact=positions == "compact") for _ in range(2)]
    inputs, output, so_far = batch(*turns[0]), None, [prompt(variant)] * 2
    for requests in turns:
        inputs = next_turn(output, inputs, *requests) if output else inputs
        output = generate(model, inputs, 3, cache=output and output[CACHE])
        for row, (oracle, request) in enumerate(zip(oracles, requests, strict=True)):
            whole, new = so_far[row] + request, [len(so_far[row]) + i for i in request.image_positions]
            assert kept_positions(model, row) == (
                new and rule(oracle, whole, new, last_report(model).rows[row])
            )
            so_far[row] = assert_turn_matches(oracle, whole, output, row)


@pytest.mark.parametrize("method", TOKEN_METHODS)
@pytest.mark.newest_only
@pytest.mark.filterwarnings("ignore:evs found no frames")
class TestEachMethod:
    @pytest.mark.parametrize("keep", [2, 9, 45, 0.5])
    def test_keeps_its_count_even_of_equal_tokens(self, method, keep):
        request = prompt("llava", 2, *["image"] * 3, 3)
        model = prune(tiny_model(width=16), method, keep=keep)
        for pixels in (request.tiles, [torch.zeros_like(request.tiles[0])] * 3):
            model(**{**batch(request), "pixel_values": torch.stack(pixels)})
            assert len(kept_positions(model)) == (24 if keep == 0.5 else keep)

    def test_gradient_checkpointing_changes_no_gradient(self, method):
        inputs, gradients = batch(prompt("llava", 2, "image", "image", 6)), []
        labels = inputs["input_ids"].clone()
        labels[:, :-3] = -100
        for checkpoints in (False, True):
            model = prune(tiny_model(), method).train()
            if checkpoints:
                model.gradient_checkpointing_enable()
            with torch.enable_grad():
                model(**inputs, labels=labels, use_cache=False).loss.backward()
            gradients.append(model.model.multi_modal_projector.linear_1.weight.grad)
        assert_close(*gradients)

    def test_says_truly_whether_it_reads_the_question(self, method):
        model, chosen = prune(tiny_model(), method, keep=12), set()
        for seed in range(4):
            model(**batch(prompt("llava", 2, "image", "image") + prompt("llava", 4, seed=seed)))
            chosen.add(tuple(kept_positions(model)))
        assert (len(chosen) > 1) == METHODS[method].reads_question

    @pytest.mark.parametrize("variant", ["idefics3", "next-vicuna", "qwen2.5-vl"])
    def test_a_row_among_others_and_in_beams_is_as_alone(self, method, variant):
        model = prune(tiny_model(variant), method, keep=6)
        requests = [
            prompt(variant, 9),
            prompt(variant, 2, (1, 2), 3, seed=1),
            prompt(variant, "image", 2, (2, 1), 2),
        ]
        together = generate(model, batch(*requests), 3, num_beams=2, output_scores=True).sequences_scores
        alone = [
            generate(model, batch(x), 3, num_beams=2, output_scores=True).sequences_scores for x in requests
        ]
        assert_close(together, torch.cat(alone))


def test_too_many_tokens_to_compare_are_refused(monkeypatch):
    monkeypatch.setattr("vlmprune.methods.tokens.greedy.MOST_TOKENS", 15)
    with pytest.raises(VLMPruneError, match="all pairs of image tokens"):
        prune(tiny_model(), "divprune")(**batch(prompt("llava", 2, "image", 2)))
