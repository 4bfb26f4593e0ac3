"""The parts of the vLLM plug-in that need no vLLM. `make test-vllm` runs the whole."""

import pytest
import torch
from support.processors import marks, tiny_processor
from support.served import VARIANTS, picture
from support.tiny import kept_positions, tiny_model
from support.zoo import is_tiled
from torch.fx.experimental.proxy_tensor import make_fx

from vlmprune import TokenMethod, prune
from vlmprune.errors import OptionError
from vlmprune.measure.single_image import SingleImagePruner, survivors
from vlmprune.methods import METHODS
from vlmprune.models import family_of
from vlmprune.plan.plan import plan_for_call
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


def test_text_goes_on_from_where_each_whole_image_ended():
    first, second = torch.tensor([[0, 0, 9, 10]] * 3), torch.tensor([[0, 0, 0, 2]] * 3)
    positions, ahead = prompt_positions(10, [(1, first), (5, second)])
    assert positions.tolist() == [[0, 1, 1, 10, 11, 12, 12, 12, 14, 15]] * 3 and ahead == 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_offsets_reach_a_replayed_graph_once(dtype):
    """A traced graph, like a CUDA graph, holds the tensors that it was captured on and runs no Python."""
    offsets, positions = Offsets(8, torch.device("cpu")), torch.arange(8).repeat(3, 1)
    graph = make_fx(lambda: offsets.applied(positions) * 1)()
    wanted, features = torch.tensor([[0, 127], [128, 16_385], [2_000_001, 5]]), torch.randn(2, 4).to(dtype)
    is_image = torch.tensor([False, True, False, True, False])
    taken = offsets.take(with_offsets(features, wanted).split(1), is_image)
    assert torch.equal(torch.cat(taken), features)
    assert torch.equal(graph(), positions.index_add(1, torch.tensor([1, 3]), wanted))
    assert torch.equal(graph(), positions)
    assert offsets.take([], None) == []


def test_a_step_that_skips_the_offsets_is_caught():
    offsets = Offsets(8, torch.device("cpu"))
    offsets.take([with_offsets(torch.zeros(1, 4), torch.ones(3, 1, dtype=torch.long))], torch.tensor([True]))
    with pytest.raises(RuntimeError, match="without its images' positions"):
        offsets.take([], None)
