"""The hooks on a model's image encoder. They are attached when a plan first needs them."""

import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from vlmprune.engine.hf import tap
from vlmprune.engine.hf.guards import refuse_data_parallel
from vlmprune.engine.hf.scope import scope_of, setting
from vlmprune.engine.hf.wrapping import Attachment, Method
from vlmprune.engine.layout import images_to_encode
from vlmprune.engine.request import EncodedAhead
from vlmprune.engine.vision.attention import Backend
from vlmprune.engine.vision.encoder import EncoderPass
from vlmprune.engine.vision.outputs import OUTPUTS_ATTRIBUTE
from vlmprune.models.base import Family, modality_of

RUNNING: ContextVar[EncoderPass | None] = ContextVar("encoder pass", default=None)
ENCODER_TAP = "vlmprune_encoder"


def attach_encoder(attachment: Attachment, family: Family) -> None:
    towers = {modality: family.tower(modality) for modality in family.token_ids}  # any refusal comes first
    for modality, tower in towers.items():
        attachment.wrap(*tower.entry, partial(_encode, modality))
    for tower in {tower.module: tower for tower in towers.values()}.values():
        attachment.wrap(tower.module, "forward", _enter_tower)
        attachment.wrap(tower.module, "_replicate_for_data_parallel", refuse_data_parallel)
        # A packed encoder is only read, and would lose FlashAttention's packing in a tapped layer.
        for number in range(len(tower.layers) - 1 if tower.is_packed else 0, len(tower.layers)):
            attachment.wrap(tower.layers[number], "forward", partial(_run_layer, number))
            attachment.tap(tower.attentions[number], ENCODER_TAP)
    for projector in {tower.projector for tower in towers.values()}:
        attachment.hook(projector, _enter_projector)


def _encode(
    modality: str, owner: Attachment, module: nn.Module, original: Method, inputs: dict[str, Any]
) -> Any:
    _, request, arguments = scope_of(owner)
    # A pass may be running already: get_video_features can call get_image_features.
    if RUNNING.get() is not None or request is None or (plan := request.plan.encoder) is None:
        return original(**inputs)
    rows = [[x for x in row if modality_of(x) == modality] for row in images_to_encode(request, arguments)]
    tower = request.family.tower(modality)
    inputs = inputs | {x: inputs[x].cpu() for x in tower.host_arguments if isinstance(inputs.get(x), Tensor)}
    running = EncoderPass(plan, tower, [x for row in rows for x in row], inputs)
    with setting(RUNNING, running):
        features = original(**inputs)
    outputs = iter(running.outputs() if running.arguments else getattr(features, OUTPUTS_ATTRIBUTE, []))
    by_row = [list(islice(outputs, len(row))) for row in rows]
    if arguments is None:
        handle = weakref.ref(features) if isinstance(features, Mapping) else None
        request.encoded_ahead.append(EncodedAhead(modality, by_row, handle))
    else:
        request.encoder_outputs[modality] = by_row
    return features


def _enter_tower(owner: Attachment, module: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
    if (running := RUNNING.get()) is not None:
        running.arguments = inputs
    return original(**inputs)


def _run_layer(
    number: int, owner: Attachment, layer: nn.Module, original: Method, inputs: dict[str, Any]
) -> Any:
    running = RUNNING.get()
    return original(**inputs) if running is None else running.run_layer(number, original, inputs)


def _enter_projector(module: nn.Module, args: tuple[Tensor, ...], kwargs: Any) -> None:
    if (running := RUNNING.get()) is not None and running.records:
        running.features = args[0].detach()


def _tap(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    def named(name: str) -> Callable[..., Any]:
        return partial(tap.backend_named(module, name), **kwargs)

    own = module.config.original._attn_implementation
    if (running := RUNNING.get()) is None:
        return named(own)(query, key, value, attention_mask)
    # FlashAttention takes no bias, so SDPA stands in.
    backend = Backend(named(own), named("eager" if own == "eager" else "sdpa"), is_fused=own != "eager")
    return running.attend(backend, query, key, value, attention_mask, kwargs["scaling"])


AttentionInterface.register(ENCODER_TAP, _tap)
