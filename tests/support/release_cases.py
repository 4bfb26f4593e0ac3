"""What a release must go on doing. Run as a program, it saves the results of the cases in a JSON file."""

import json
import sys
import warnings
from pathlib import Path

import torch

from support.tiny import CACHE, batch, forward, generate, next_turn, prompt, tiny_model
from vlmprune import last_report, prune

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


@torch.no_grad()
def run_case(variant, plan, shape, use, backend):
    """After each call: the logits, each layer's positions in slot order, and the report."""
    model = prune(tiny_model(variant, backend), **plan)
    inputs = batch(*(prompt(variant, *parts, seed=row) for row, parts in enumerate(SHAPES[shape])))
    with warnings.catch_warnings(action="ignore"):
        return [
            (logits, [layer.positions.tolist() for layer in cache.layers], last_report(model).to_dict())
            for logits, cache in USES[use](model, variant, inputs)
        ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.save([run_case(*case) for case in json.loads(Path(sys.argv[1]).read_text())], sys.argv[2])
