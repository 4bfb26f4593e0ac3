"""What each token method keeps, and how a user's own plugs in."""

from itertools import pairwise

import pytest
import torch
from support.tiny import batch, prompt, tiny_model

from vlmprune import TokenMethod, VLMPruneError, VLMPruneWarning, last_report, prune


def kept(plan, request=None, **options):
    model = prune(tiny_model(patch=4), plan, **options)
    model(**batch(request or prompt("llava", 2, "image", 2, tile_tokens=64)))
    return [list(image.kept_indices) for image in last_report(model).rows[0].images]


def test_grid_keeps_a_lattice_or_a_chequerboard():
    assert kept("grid", keep=0.25) == [
        [8 * row + column for row in range(0, 8, 2) for column in range(0, 8, 2)]
    ]
    assert kept("grid", keep=0.5) == [[i for i in range(64) if (i // 8 + i % 8) % 2 == 0]]


@pytest.mark.parametrize("keep", range(2, 128, 9))
def test_grid_spreads_any_count_over_images_and_their_quarters(keep):
    first, second = kept("grid", prompt("llava", 2, "image", "image", 2, tile_tokens=64), keep=keep)
    assert (len(first), len(second)) == (keep - keep // 2, keep // 2)
    quarters = torch.tensor([i // 32 * 2 + i % 8 // 4 for i in first]).bincount(minlength=4)
    assert quarters.max() - quarters.min() <= 1


def test_random_follows_its_seed_and_leaves_the_global_generator_alone():
    expected = kept("random", seed=3)
    torch.manual_seed(99)
    state = torch.get_rng_state()
    assert kept("random", seed=3) == expected != kept("random", seed=4)
    assert torch.equal(torch.get_rng_state(), state)
    assert kept("fastv", k=0) == kept("random")


def test_amounts():
    assert len(kept("fastv", keep=0.001)[0]) == 1
    assert len(kept("fastv", keep=10)[0]) == 10
    assert (
        kept("fastv", keep="25%")
        == kept("fastv", keep=0.25)
        == kept("fastv", r=0.75)
        == kept("fastv", keep=16)
    )


def test_a_count_above_the_image_keeps_all_and_says_why():
    model = prune(tiny_model(), "fastv", keep=640)
    model(**batch(prompt("llava", 2, *["image"] * 36, 2)))
    report = last_report(model)
    assert (report.image_tokens_in, report.image_tokens_out, report.flop_ratio) == (576, 576, 1)
    assert report.to_dict()["reason"] == "keep=640 covers all 576 image tokens"
    assert report.reason in str(report)


def test_a_last_token_that_is_an_image_is_one_of_the_kept():
    assert kept("grid", prompt("llava", 2, "image", tile_tokens=64), keep=2) == [[0, 63]]


def test_a_method_written_for_the_first_release_runs():
    class Central(TokenMethod):
        def score(self, tokens):
            centres = (tokens.boxes[:, :2] + tokens.boxes[:, 2:]) / 2
            return -(centres - 0.5).norm(dim=1)

    model = prune(tiny_model(), method=Central(k=2, keep=0.25))
    model(**batch(prompt("llava", 2, "image", 2)))
    assert last_report(model).plan.startswith("central(")
    assert last_report(model).rows[0].images[0].kept_indices == (5, 6, 9, 10)


@pytest.mark.parametrize(
    ("scores", "message"),
    [(torch.zeros(3), "shape"), (None, "NoneType"), (torch.full((64,), torch.nan), "NaN")],
)
def test_bad_scores_name_the_method(scores, message):
    class Broken(TokenMethod):
        def score(self, tokens):
            return scores

    with pytest.raises(VLMPruneError, match=f"Broken.score.*{message}"):
        kept(Broken())


@pytest.mark.parametrize("variant", ["llava", "onevision", "video-llava", "qwen3-vl"])
def test_evs_keeps_the_first_frame_and_then_what_changed_most(variant):
    model, request = tiny_model(variant), prompt(variant, 2, "video", 2)
    embeddings = model(**batch(request), output_hidden_states=True).hidden_states[0][0]
    prune(model, "evs", keep=0.75)(**batch(request))
    images = last_report(model).rows[0].images
    positions, size = request.image_positions, images[0].tokens
    frames = [positions[start : start + size] for start in range(0, len(images) * size, size)]
    change = dict.fromkeys(positions, 3.0)
    for before, frame in pairwise(frames):
        for a, b in zip(before, frame, strict=True):
            change[b] = 1 - float(torch.cosine_similarity(embeddings[a], embeddings[b], dim=0))
    expected = sorted(sorted(positions, key=lambda i: -change[i])[: round(0.75 * len(positions))])
    assert [position for image in images for position in image.kept_positions] == expected
    assert [image.frame for image in images] == (
        [None] * 2 if variant == "llava" else list(range(len(images)))
    )


def test_evs_starts_afresh_in_each_video_and_warns_of_a_lone_image():
    model = prune(tiny_model("next-video"), "evs", keep=8)
    model(**batch(prompt("next-video", 2, "video", "video", 2)))
    assert [len(image.kept_indices) for image in last_report(model).rows[0].images] == [4, 0, 0, 0] * 2
    with pytest.warns(VLMPruneWarning, match="no frames to compare"):
        assert kept("evs") == kept("grid")
