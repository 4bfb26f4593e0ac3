"""The cases whose results must not change from one release to the next.

Run as a program with a released vlmprune on the path, it writes the expected values.
"""

import json
import warnings
from zlib import crc32

import torch

from support.pairwise import pairwise
from support.paths import ROOT
from support.registry import fits, removing
from support.tiny import CACHE, batch, forward, generate, next_turn, prompt, tiny_model
from vlmprune import last_report, prune

EXPECTED = ROOT / "tests" / "conformance" / "released.jsonl"
# The families that differ most in the engine, and the methods of the first release.
VARIANTS = ["llava", "idefics3", "next-mistral", "qwen3-vl", "gemma3"]
METHODS = [
    "auto",
    "ink",
    "tiles",
    "tome",
    "novel",
    "fastv",
    "divprune",
    "scope",
    "mmtok",
    "cdpruner",
    "pyramiddrop",
    "feather",
    "evs",
    "random",
    "grid",
    "lookm",
    "h2o",
    "snapkv",
    "window",
    "focus",
    "fastv+lookm",
    "tome+pyramiddrop+focus",
]
PLANS = [
    *map(removing, METHODS),
    {"method": "h2o", "budget": 0.6, "schedule": "pyramid", "pooling": "avg"},
    {"method": "grid+snapkv", "budget": 20, "decode": "grow"},
]
SHAPES = {
    "one row": [[3, (1, 2), 2, "image", 4]],
    "ragged": [[2, "image", "image", 3], [27], [1, "video", 2]],
}


def _two_turns(model, variant, inputs, **settings):
    one = generate(model, inputs, 9, **settings)
    yield torch.stack(one.logits), one[CACHE]
    turns = [prompt(variant, 2, "image", "image", 3, seed=9)] * len(inputs["input_ids"])
    two = generate(model, next_turn(one, inputs, *turns), 4, cache=one[CACHE], **settings)
    yield torch.stack(two.logits), two[CACHE]


def _by_hand(model, variant, inputs):
    output, mask = model(**inputs), inputs["attention_mask"]
    for _ in range(5):
        yield output.logits, output[CACHE]
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        step = {"input_ids": torch.full((len(mask), 1), 20), "attention_mask": mask}
        output = forward(model, step, output[CACHE])


def _beams(model, variant, inputs):
    output = generate(model, inputs, 5, num_beams=2)
    yield torch.stack(output.logits), output[CACHE]


USES = {"two turns": _two_turns, "by hand": _by_hand, "beams": _beams}


def _model(variant, backend):
    """Each weight is seeded by its name, so that the order in which transformers builds them is no matter."""
    model = tiny_model(variant, backend)
    for name, weight in model.named_parameters():
        generator = torch.Generator().manual_seed(crc32(name.encode()))
        if weight.ndim > 1:
            weight.normal_(std=1.3 / weight[0].numel() ** 0.5, generator=generator)
        else:
            weight.normal_(mean=float("norm" in name and "bias" not in name), std=0.1, generator=generator)
    return model


def _summary(logits, cache, report):
    """Four projections of all the logits, the cache's size, and checksums of what must be equal."""
    directions = torch.randn(logits.numel(), 4, generator=torch.Generator().manual_seed(0))
    held = [[[sorted(head) for head in row] for row in layer.positions.tolist()] for layer in cache.layers]
    report.pop("drafts", None)
    for row in report["rows"]:
        row.pop("encoder", None)
    return {
        "logits": [round(x, 5) for x in (logits.flatten() @ directions / logits.numel() ** 0.5).tolist()],
        "bytes": report.pop("cache_bytes"),
        "positions": crc32(json.dumps(held).encode()),
        "report": crc32(json.dumps(report, sort_keys=True).encode()),
    }


@torch.no_grad()
def run_case(variant, plan, shape, use, backend):
    """A summary after each call."""
    model = prune(_model(variant, backend), **plan)
    inputs = batch(*(prompt(variant, *parts, seed=row) for row, parts in enumerate(SHAPES[shape])))
    with warnings.catch_warnings(action="ignore"):
        return [_summary(*x, last_report(model).to_dict()) for x in USES[use](model, variant, inputs)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    axes = VARIANTS, PLANS, SHAPES, USES, ["sdpa", "eager"]
    cases = pairwise(*axes, allowed=lambda variant, plan, *_: fits(variant, plan["method"]))
    EXPECTED.write_text("".join(json.dumps([case, run_case(*case)]) + "\n" for case in cases))
