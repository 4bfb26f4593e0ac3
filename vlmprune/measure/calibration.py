"""Measuring where a model reads its images, from its own answers, for `focus`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from vlmprune.engine.attention.scores import Attention
from vlmprune.engine.hf.scope import setting
from vlmprune.engine.passes import OBSERVER
from vlmprune.errors import InputError
from vlmprune.measure.runner import Runner
from vlmprune.methods import Focus, SnapKV
from vlmprune.methods.cache.focus import OBSERVATION_WINDOW
from vlmprune.methods.cache.weights import weights_text
from vlmprune.models.layers import describe_layers
from vlmprune.plan.plan import Plan

STEPS = 16  # of each answer
LEAST_STEPS = 2  # for attention to move


@dataclass(frozen=True)
class Reading:
    """Attention to one prompt's image tokens. Lists are by layer with keys."""

    asked: list[Tensor]  # [kv_heads, tokens]: the prompt's, as `focus` weighs its queries
    read: list[Tensor]  # [steps, kv_heads, tokens]: the answer's


def calibrated(method: Focus, runner: Runner, prompts: Iterable[Any]) -> Focus:
    """With the layer shares and head weights that these prompts show, each as a batch of one."""
    readings = (observed(method, runner, inputs) for inputs in prompts)
    found = [measures(x) for x in readings if x.asked[0].shape[1] and len(x.read[0]) >= LEAST_STEPS]
    if not found:
        raise InputError(
            f"no answer about an image is longer than {LEAST_STEPS} tokens, so none shows where the model "
            "reads: ask for something longer, as with --prompt 'Read this page.'"
        )
    shares = torch.stack([own for own, _ in found]).mean(dim=0)
    heads = [torch.stack(layer).mean(dim=0) for layer in zip(*(own for _, own in found), strict=True)]
    # Squaring sets the few heads that foretell above the many. Squared shares would starve the other layers.
    return replace(method, layer_shares=_text([shares]), head_weights=_text([x.square() for x in heads]))


def measures(reading: Reading) -> tuple[Tensor, list[Tensor]]:
    """How much each layer reads, and how well each head's look from the prompt foretells what is read.

    Reading moves from word to word. What a head attends to at every step is a sink, and is taken off.
    """
    moving = [(x - x.median(dim=0).values).clamp(min=0) for x in reading.read]
    shares = torch.stack([x.amax(dim=2).mean() for x in moving])
    places = torch.stack([x.square().sum(dim=(0, 1)) for x in moving]).sum(dim=0).sqrt()
    return shares, [cosine_similarity(x, places[None], dim=1) for x in reading.asked]


def observed(method: Focus, runner: Runner, inputs: Any) -> Reading:
    attending = [x for x in describe_layers(runner.decoder) if not x.is_recurrent]
    layers, length = cycle(attending), inputs["input_ids"].shape[1]
    masses: dict[int | None, list[Tensor]] = {x.index: [] for x in attending if x.has_keys}

    def observe(attention: Attention) -> None:
        layer, from_end = next(layers), torch.arange(attention.queries.shape[2], 0, -1)
        is_prompt = len(from_end) > 1
        if is_prompt and layer.shares_keys:
            return  # the layer that owns the keys has chosen by then
        weights = method.query_weights(from_end) * (from_end <= OBSERVATION_WINDOW) if is_prompt else from_end
        mass = attention.mass_by_position(weights, length)
        if layer.shares_keys:
            masses[layer.source][-1] += mass
        else:
            masses[layer.source].append(mass)

    settings = {"max_new_tokens": STEPS + 1, "do_sample": False, "num_beams": 1, "prefill_chunk_size": None}
    with setting(OBSERVER, observe):
        report = runner.generate(inputs, Plan(cache=SnapKV(budget=1.0)), **settings).report
    assert report is not None
    positions = [x for image in report.rows[0].images for x in image.kept_positions]
    by_layer = [torch.stack(own)[..., positions] for own in masses.values()]
    return Reading([x[0] for x in by_layer], [x[1:] for x in by_layer])


def _text(rows: Sequence[Tensor]) -> str:
    """In hundredths of the greatest."""
    most = torch.cat(list(rows)).max().clamp(min=1e-30)
    return weights_text(tuple(tuple((100 * x / most).round().tolist()) for x in rows))
