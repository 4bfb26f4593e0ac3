"""Preparing the arguments of the model's forward under a plan."""

from typing import Any

from torch import Tensor

from vlmprune.engine.compat import given_cache
from vlmprune.engine.hf.embeddings import identify_tokens
from vlmprune.engine.hf.pixels import repeat_by_row
from vlmprune.engine.inputs.layout import mrope_positions, real_tokens
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.cache import state_of
from vlmprune.models.base import MERGED


def prepare_forward(request: Request, inputs: dict[str, Any]) -> dict[str, Any]:
    """Change `inputs` into what the model must get, and return the arguments that describe the forward."""
    family, prompt, ids = request.family, request.prompt, inputs.get("input_ids")
    if prompt is not None and request.samples > 1:
        repeat_by_row(family, inputs, prompt.pixels, prompt.ids, request.samples)
    for name in ("labels", "shift_labels") if request.plan.tokens or request.plan.vision else ():
        if isinstance(inputs.get(name), Tensor):  # prefill clears those that a dropped token would predict
            inputs[name] = inputs[name].clone()
    request.encoder_outputs = {}
    for modality, by_row, features in request.encoded_ahead:
        given = family.features(modality, inputs)
        if (prompt is not None) if features is None else (given is not None and given is features()):
            request.encoder_outputs[modality] = by_row
    arguments = inputs if prompt is not None else identify_tokens(family, inputs)
    fed = inputs.get("inputs_embeds") if ids is None else ids
    if family.spatial_positions and fed is not None and inputs.get("position_ids") is None:
        state = state_of(given_cache(inputs), request.plan, family.decoder)
        real = real_tokens(inputs.get("attention_mask"), state, *fed.shape[:2])
        inputs["position_ids"] = mrope_positions(family, ids, real, arguments, state).to(fed.device)
    if arguments.get(MERGED) and not family.modalities(inputs):
        del inputs["input_ids"]  # they were only to show the images, and most models refuse to take both
    return arguments
