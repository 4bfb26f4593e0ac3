"""What each method asks of a GPU, counted on a pretend one: 32 layers, and 2,880 image tokens.

`pytest -s` prints the counts. The vision methods are counted with an encoder of true depth, elsewhere.
"""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
from support.pretend import GPU, Pretend, count_request, put
from support.pretend_triton import with_triton
from support.registry import CACHE_METHODS, TOKEN_METHODS
from support.tiny import batch, prompt, tiny_model
from support.zoo import FIRST_WORD, tiny_config
from transformers import LlavaForConditionalGeneration

from vlmprune import KIVI, prune, unprune
from vlmprune.engine.attention import blocks
from vlmprune.methods.cache import merging

pytestmark = pytest.mark.filterwarnings("ignore:lookm had to evict", "ignore:Use of masked_fill_ on expanded")
TRUE_HEADS = 32


@cache
def model_with_five_images():
    config = tiny_config("llava", heads=1, kv_heads=1, layers=32, patch=2, width=8)
    config.vision_config.image_size, config.text_config.max_position_embeddings = 48, 4096
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = LlavaForConditionalGeneration(config).eval()
    model.generation_config.suppress_tokens = list(range(FIRST_WORD))
    return put(model)


@cache
def counts(method, rows):
    prompts = [prompt("llava", 5, *["image"] * 5, 40 + 7 * i, seed=i, tile_tokens=576) for i in range(rows)]
    pixels = torch.randn(5 * rows, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    model = prune(model_with_five_images(), method) if method else unprune(model_with_five_images())
    pretend = Pretend(skips_attention=True)
    steps = 4 if method in CACHE_METHODS else 2  # the first two lay a bounded cache out
    with nullcontext() if method == "auto" else with_triton(pretend):
        return count_request(model, put({**batch(*prompts), "pixel_values": pixels}), pretend, steps)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("method", ["auto", *TOKEN_METHODS, *CACHE_METHODS])
def test_the_limits(method, rows, monkeypatch):
    # The model has one head, so these make as many blocks as a 7B model's heads would.
    monkeypatch.setattr(blocks, "DEVICE_LOGITS", blocks.DEVICE_LOGITS // TRUE_HEADS)
    monkeypatch.setattr(merging, "DEVICE_COSINES", merging.DEVICE_COSINES // TRUE_HEADS)
    (prefill, step), (stock_prefill, stock_step) = counts(method, rows), counts(None, rows)
    print(f"\n{method}, {rows} row(s): prefill {dict(prefill)}, a step {dict(step)}")
    assert prefill["kernels"] <= (4 if method in ("h2o", "lookm") else 2.5) * stock_prefill["kernels"]
    assert prefill["waits"] <= 16 and prefill["uploads"] <= 16 and prefill["bytes_down"] <= 2_000_000
    assert step["kernels"] <= 1.1 * stock_step["kernels"]
    assert step["waits"] <= stock_step["waits"] and not step["uploads"]


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("read", [1.0, 0.1])
def test_a_packed_cache_launches_more_in_a_step_and_waits_no_more(read, rows):
    (prefill, step), (stock_prefill, stock_step) = counts(KIVI(read=read), rows), counts(None, rows)
    print(f"\nkivi, read={read}, {rows} row(s): prefill {dict(prefill)}, a step {dict(step)}")
    assert prefill["kernels"] <= 2.5 * stock_prefill["kernels"]
    assert prefill["waits"] <= 16 and prefill["uploads"] <= 16 and prefill["bytes_down"] <= 2_000_000
    assert step["waits"] <= stock_step["waits"] and not step["uploads"]


@pytest.mark.parametrize(
    "plan", [{"method": "grid"}, {"method": "h2o", "budget": 0.5, "schedule": "pyramid"}]
)
def test_sliding_layers_take_the_fast_path(plan):
    def step_kernels(model):
        inputs = put(batch(prompt("gemma3", 30, "image", 4), prompt("gemma3", 20, "image", 9)))
        step = count_request(put(model), inputs)[1]
        assert step["waits"] <= 2 and not step["uploads"]
        return step["kernels"]

    assert step_kernels(prune(tiny_model("gemma3"), **plan)) <= 1.1 * step_kernels(tiny_model("gemma3"))


def test_the_pretend_gpu_counts_what_it_should_and_refuses_to_mix_devices():
    with Pretend() as pretend:
        x = torch.arange(6.0).cuda()
        y = (x * 2).view(2, 3).T
        assert (y.device, y.is_cuda, y[y > 4].tolist()) == (GPU, True, [6, 8, 10])
        assert pretend.counts == {"kernels": 5, "uploads": 1, "waits": 2, "bytes_down": 12}
        for other in (torch.ones(6), x.to("cuda:1")):
            with pytest.raises(RuntimeError, match="one device"):
                x + other
