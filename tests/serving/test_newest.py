"""Every listed class on the newest release, in the model runner that GPUs use.

`make test-vllm-newest` gives that release the CPU build's kernels, and Triton's interpreter runs the rest.
The interpreter is slow, so these prompts are short.
"""

from importlib.metadata import requires

import pytest
import vllm
from packaging.requirements import Requirement
from support.served import (
    ENGINE,
    VARIANTS,
    assert_same,
    checkpoint,
    forked,
    on_transformers,
    on_vllm,
    prompt_of,
    requests,
)
from support.zoo import is_tiled
from vllm.multimodal import MULTIMODAL_REGISTRY

from vlmprune.serving.vllm.support import NEWEST

pytestmark = pytest.mark.filterwarnings("ignore::vlmprune.VLMPruneWarning")
# The first two share two images and a cache block. The last has no image.
ASKED = [[x if x != "w7 " * 300 else "w7 " * 130 for x in parts] for parts in requests(0)]
SETTINGS = ENGINE | {"max_num_batched_tokens": 128, "max_num_seqs": 4, "long_prefill_token_threshold": 23}


def _run(folder, plan):
    engine = vllm.LLM(folder, hf_overrides={"vlmprune": plan}, **SETTINGS)
    return on_vllm(engine, folder, None, ASKED[:1]) + on_vllm(engine, folder, None, ASKED[1:])


def test_this_is_the_newest_supported_release():
    assert vllm.__version__.startswith("{}.{}.".format(*NEWEST))


def test_our_requirements_can_be_installed_beside_its_own():
    def needs(package, extra):
        found = map(Requirement, requires(package))
        return {x.name: x.specifier for x in found if not x.marker or x.marker.evaluate({"extra": extra})}

    ours, theirs = needs("vlmprune", "serve"), needs("vllm", "")
    both = {name: ours[name] & theirs[name] for name in ours if ours[name] and theirs.get(name)}
    assert both and not {name: x for name, x in both.items() if not any(bound.version in x for bound in x)}


@pytest.mark.parametrize(
    ("variant", "method"),
    [(x, "divprune") for x in VARIANTS]
    + [(x, "ink+visionzip") for x in ("smolvlm", "qwen2.5-vl", "qwen3-vl")],
)
def test_two_images_in_split_chunks_with_a_prefix_hit_and_other_requests(variant, method):
    folder = checkpoint(variant)
    plan = {"method": method, "keep": 0.3, "per": "tile" if is_tiled(variant) else "image"}
    found = forked(_run, folder, plan)
    for answer, parts in zip(found, ASKED, strict=True):
        assert_same(answer, on_transformers(folder, plan, parts))
    assert found[1][3] >= 128, "it hit no block"


def test_a_hybrid_models_prompt_is_shortened():
    """Its recurrent layers cannot run, because the borrowed kernels take other arguments."""
    folder, plan = checkpoint("qwen3.5"), {"method": "pixelprune+divprune", "keep": 0.3, "per": "image"}
    config = vllm.EngineArgs(folder, hf_overrides={"vlmprune": plan}, **ENGINE).create_model_config()
    processor, (text, images) = MULTIMODAL_REGISTRY.create_processor(config), prompt_of(folder, ASKED[0])
    output = processor(text, processor.info.parse_mm_data({"image": images}))
    assert len(output["prompt_token_ids"]) == on_transformers(folder, plan, ASKED[0])[2]
