"""The parts of the vLLM plug-in that need no vLLM. `make test-vllm` runs the whole."""

import pytest
import torch
from PIL import Image
from support.pretend import CPU, GPU, Pretend, put
from support.pretend_triton import with_triton
from support.processors import marks, tiny_processor
from support.served import VARIANTS, picture
from support.tiny import kept_positions, tiny_model
from support.zoo import IMAGE, is_tiled
from torch.fx.experimental.proxy_tensor import make_fx

from vlmprune import TokenMethod, prune
from vlmprune.errors import OptionError
from vlmprune.measure.single_image import SingleImagePruner, survivors
from vlmprune.methods import METHODS, DivPrune
from vlmprune.methods.tokens.loops import launcher
from vlmprune.models import family_of
from vlmprune.plan.plan import Plan, plan_for_call
from vlmprune.serving.vllm.embedding import ImageEmbedder
from vlmprune.serving.vllm.image_plan import FIELD, ImagePlan
from vlmprune.serving.vllm.plans import requests_plan, served
from vlmprune.serving.vllm.positions import Offsets, prompt_positions, with_offsets

SERVED = {"auto", "ink", "tiles", "tome", "pixelprune"}
SERVED |= {"divprune", "novel", "scope", "visionzip", "vispruner", "vidcom2", "grid", "random"}


def family_for(variant):
    model = tiny_model(variant)
    return family_of(model)(model)


@pytest.mark.parametrize("name", list(METHODS))
def test_a_method_is_served_or_refused_with_what_to_use(name):
    if name in SERVED:
        plan = served(plan_for_call(name), family_for("idefics3"))
        assert plan.auto is None and (plan.tokens is None or plan.tokens.per == "tile")
    else:
        with pytest.raises(OptionError, match=rf"{name} .*use auto.*vlmprune serve"):
            served(plan_for_call(name), family_for("idefics3"))


def test_other_plans_that_cannot_be_served():
    class Mine(TokenMethod):
        def score(self, tokens):
            return tokens.hidden[:, 0]

    for plan, message in [
        (Mine(), "reads_question = False"),
        ({"method": "novel", "k": 1}, "within the decoder"),
        ({"method": "novel", "per": "image"}, "use per=tile"),
    ]:
        with pytest.raises(OptionError, match=message):
            served(plan_for_call(plan), family_for("idefics3"))


def test_a_requests_options_are_laid_over_the_servers_plan():
    servers = plan_for_call({"method": "ink+novel", "blank": 0.2})
    assert requests_plan({"keep": 3}, servers) == plan_for_call(
        {"method": "ink+novel", "blank": 0.2, "keep": 3}
    )
    assert requests_plan("novel", servers) == plan_for_call("novel")
    assert not requests_plan("none", servers).methods


@pytest.mark.filterwarnings("ignore::vlmprune.VLMPruneWarning")
@pytest.mark.parametrize("method", ["pixelprune+divprune", "ink+visionzip"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_image_alone_keeps_the_tokens_and_the_count_that_it_does_in_a_prompt(variant, method):
    family, mark = family_for(variant), marks(variant)[0]
    plan = served(plan_for_call({"method": method, "keep": 0.3}), family)
    inputs = tiny_processor(variant)(text=f"{mark} w1", images=[picture(0, 96, 64)], return_tensors="pt")
    pixels = {name: inputs[name] for name in family.image_inputs if name in inputs}
    ahead = SingleImagePruner(family, plan, inputs["input_ids"][0], pixels)
    image = SingleImagePruner(family, plan, ahead.ids, pixels, ahead.decided)
    ((kept, features),) = survivors([image], [image.encode()])

    model = prune(tiny_model(variant), method, keep=0.3, per="tile" if is_tiled(variant) else "image")
    model(**inputs)
    assert torch.tensor(image.span.positions())[kept].tolist() == kept_positions(model)
    assert len(features) == int(ahead.staying().sum()) < image.span.tokens / 2


def embedder_and_batch(variant, plan, count, is_dummy=False, device=CPU):
    """`count` copies of an image as vLLM batches them. It moves only the pixels to the device."""
    family, image = family_for(variant), Image.new("RGB", (96, 64)) if is_dummy else picture(0, 96, 64)
    plan = served(plan_for_call(plan), family)
    inputs = tiny_processor(variant)(text=marks(variant)[0], images=[image], return_tensors="pt")
    given = {name: inputs[name] for name in family.image_inputs if name in inputs}
    own = SingleImagePruner(family, Plan() if is_dummy else plan, inputs["input_ids"][0], given)
    rows = {name: len(x) if len(x) > 1 else None for name, x in given.items()}
    image_plan = ImagePlan(own.plan, rows, own.ids, own.decided, own.positions(), is_dummy)
    batch = {name: torch.cat([x] * count) for name, x in given.items()}
    put(family.model, device)
    put([x for name, x in batch.items() if name.startswith("pixel")], device)
    return ImageEmbedder(family, plan, 10_000), batch | {FIELD: [image_plan.packed()] * count}


@pytest.mark.parametrize(
    ("variant", "method"),
    [(x, "ink+visionzip") for x in [*VARIANTS, "qwen3.5"]]
    + [(x, "auto") for x in ("smolvlm", "qwen3-vl", "qwen3.5")],
)
def test_the_second_encoder_gives_the_same_tokens_on_a_gpu_with_sizes_left_on_the_cpu(variant, method):
    embedder, batch = embedder_and_batch(variant, method, 2)
    expected = embedder(batch, None)
    embedder, batch = embedder_and_batch(variant, method, 2, device=GPU)
    with Pretend():
        found = embedder(batch, None)
        assert all(x.is_cuda for x in found)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("method", ["pixelprune+divprune", "visionzip"])
@pytest.mark.parametrize(
    "variant", ["llava", "next-vicuna", "onevision", "qwen2.5-vl", "qwen3-vl", "qwen3.5"]
)
def test_a_batch_of_images_synchronises_with_the_gpu_once(variant, method, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "synchronize", pytest.fail)
    embedder, batch = embedder_and_batch(variant, {"method": method, "keep": 0.2}, 3, device=GPU)
    with Pretend(by_line=True) as pretend, with_triton(pretend):
        embedder(batch, None)
    blocking = [line for kind, line in pretend.lines.elements() if kind in ("waits", "uploads")]
    if variant in (
        "next-vicuna",
        "onevision",
    ):  # transformers uploads each image's length, as it does unpruned
        blocking = [line for line in blocking if not line.startswith("modeling_llava")]
    assert len(blocking) == 1, blocking


@pytest.mark.parametrize("variant", ["llava", "idefics3", "qwen3-vl"])
def test_profiling_runs_the_servers_plan_on_every_token_and_still_returns_them_all(variant, monkeypatch):
    compared, compare = [], DivPrune.compare
    monkeypatch.setattr(
        DivPrune, "compare", lambda x, tokens: compared.append(len(tokens)) or compare(x, tokens)
    )
    embedder, batch = embedder_and_batch(variant, "pixelprune+divprune", 2, is_dummy=True)
    tokens = sum(map(len, embedder(batch, None)))
    image_token = embedder.family.config.image_token_id
    assert tokens == sum(compared) == 2 * (ImagePlan.unpacked(batch[FIELD][0]).ids == image_token).sum()


@pytest.mark.parametrize("method", ["divprune", "novel"])
def test_profiling_compiles_every_kernel_that_a_smaller_image_needs(method, monkeypatch):
    family, launched = family_for("qwen3-vl"), set()
    embedder = ImageEmbedder(family, served(plan_for_call(method), family), 10_000)
    monkeypatch.setattr(launcher, "uses_triton", lambda _: True)
    monkeypatch.setattr(
        launcher, "launch", lambda name, *_, **constants: launched.add((name, str(constants)))
    )

    def kernels(rows, is_dummy):
        plan, ids = Plan() if is_dummy else embedder.servers_plan, torch.full((rows * 10,), IMAGE)
        sizes = {"pixel_values": 1, "image_grid_thw": None}
        packed = ImagePlan(plan, sizes, ids, None, torch.zeros(3, 1), is_dummy).packed()
        batch = {"pixel_values": torch.zeros(1, 1), "image_grid_thw": torch.tensor([[1, 2 * rows, 20]])}
        launched.clear()
        embedder(batch | {FIELD: [packed]}, lambda **_: [torch.randn(len(ids), 8)])
        return set(launched)

    needed = [kernels(rows, False) for rows in (2, 103, 205)]
    assert len(set(map(frozenset, needed))) == 3 and set.union(*needed) <= kernels(210, True)


def test_text_goes_on_from_where_each_whole_image_ended():
    first, second = torch.tensor([[0, 0, 9, 10]] * 3), torch.tensor([[0, 0, 0, 2]] * 3)
    positions, ahead = prompt_positions(10, [(1, first), (5, second)])
    assert positions.tolist() == [[0, 1, 1, 10, 11, 12, 12, 12, 14, 15]] * 3 and ahead == 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_offsets_reach_a_replayed_graph_once(dtype):
    """A traced graph, like a CUDA graph, holds the tensors that it was captured on and runs no Python."""
    offsets, positions = Offsets(8, 2**22, torch.device("cpu")), torch.arange(8).repeat(3, 1)
    graph = make_fx(lambda: offsets.applied(positions) * 1)()
    wanted, features = torch.tensor([[0, 127], [128, 16_385], [2_000_001, 5]]), torch.randn(2, 4).to(dtype)
    is_image = torch.tensor([False, True, False, True, False])
    taken = offsets.take(with_offsets(features, wanted).split(1), is_image)
    assert torch.equal(torch.cat(taken), features)
    assert torch.equal(graph(), positions.index_add(1, torch.tensor([1, 3]), wanted))
    assert torch.equal(graph(), positions)
    assert offsets.take([], None) == []


def test_no_position_passes_the_end_of_the_rotary_table():
    offsets = Offsets(8, 100, torch.device("cpu"))
    assert offsets.applied(torch.arange(98, 102).repeat(3, 1)).tolist() == [[98, 99, 99, 99]] * 3


def test_a_step_that_skips_the_offsets_is_caught():
    offsets = Offsets(8, 2**22, torch.device("cpu"))
    offsets.take([with_offsets(torch.zeros(1, 4), torch.ones(3, 1, dtype=torch.long))], torch.tensor([True]))
    with pytest.raises(RuntimeError, match="without its images' positions"):
        offsets.take([], None)
