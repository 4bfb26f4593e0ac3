"""The hooks on a model's image encoder. They are attached when a plan first needs them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from inspect import ismethod
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from vlmprune.engine.hf import tap
from vlmprune.engine.hf.guards import refuse_data_parallel
from vlmprune.engine.hf.scope import scope_of, setting
from vlmprune.engine.hf.wrapping import Attachment, Method
from vlmprune.engine.inputs.layout import images_to_encode
from vlmprune.engine.inputs.request import EncodedAhead, Request
from vlmprune.engine.linear import fast_linears
from vlmprune.engine.vision.attention import Backend
from vlmprune.engine.vision.base import EncoderPass
from vlmprune.engine.vision.encoder import encoder_pass
from vlmprune.engine.vision.outputs import OUTPUTS_ATTRIBUTE
from vlmprune.engine.vision.packed import PackedPass
from vlmprune.engine.vision.repeats import encode_distinct_images, encode_distinct_tiles
from vlmprune.errors import UnsupportedError
from vlmprune.models.base import IMAGE, Family, modality_of
from vlmprune.plan.plan import Plan
from vlmprune.spans import ImageSpan

RUNNING: ContextVar[EncoderPass | None] = ContextVar("encoder pass", default=None)
ENCODER_TAP = "vlmprune_encoder"
PACKING_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids")


def needs_encoder_hooks(plan: Plan, family: Family) -> bool:
    if plan.exact is None or not family.has_encoder:
        return plan.encoder is not None
    try:
        return all(map(family.tower, family.token_ids))
    except UnsupportedError:  # a family need not describe its encoder, which then encodes repeats too
        return False


def attach_encoder(attachment: Attachment, family: Family) -> None:
    towers = {modality: family.tower(modality) for modality in family.token_ids}  # any refusal comes first
    for modality, tower in towers.items():
        attachment.wrap(*tower.entry, partial(_encode, modality))
    for tower in {tower.module: tower for tower in towers.values()}.values():
        attachment.wrap(tower.module, "forward", _enter_tower)
        attachment.wrap(tower.module, "_replicate_for_data_parallel", refuse_data_parallel)
        for number, layer in enumerate(tower.layers):
            attachment.wrap(layer, "forward", partial(_run_layer, number))
        # A layer that takes cu_seqlens loses FlashAttention's packing if tapped, so only the last is read.
        layout = tower.layout
        for attention in tower.attentions[-1 if layout and layout.images == "cu_seqlens" else 0 :]:
            attachment.tap(attention, ENCODER_TAP)
        for is_merger, modules in ((False, layout.embedders), (True, layout.mergers)) if layout else ():
            for module in modules:
                attachment.wrap(module, "forward", partial(_run_by_token, is_merger))
    for projector in {tower.projector for tower in towers.values()}:
        attachment.hook(projector, _enter_projector)


def _encode(
    modality: str, owner: Attachment, module: nn.Module, original: Method, inputs: dict[str, Any]
) -> Any:
    _, request, arguments = scope_of(owner)
    # Replayed features stand in for the method, and need all the images at once.
    if request is not None and request.plan.exact and not request.family.encodes_tiles and ismethod(original):
        return (
            encode_distinct_images(request.family, original, inputs)
            if modality == IMAGE
            else original(**inputs)
        )
    # A pass may be running already: get_video_features can call get_image_features.
    if RUNNING.get() is not None or request is None or (plan := request.plan.encoder) is None:
        return original(**inputs)
    rows = [[x for x in row if modality_of(x) == modality] for row in images_to_encode(request, arguments)]
    tower = request.family.tower(modality)
    inputs = inputs | {x: inputs[x].cpu() for x in tower.host_arguments if isinstance(inputs.get(x), Tensor)}
    running = encoder_pass(plan, tower, [x for row in rows for x in row], inputs)
    if plan.vision is not None:
        running.open_ended = _images_that_end_a_row(request, arguments, rows, modality)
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


def _images_that_end_a_row(
    request: Request, arguments: Any, rows: Sequence[Sequence[ImageSpan]], modality: str
) -> list[int]:
    """Their numbers. Such an image's last token begins the answer, so it must stay."""
    vision, family = request.plan.vision, request.family
    assert vision is not None
    if not (vision.drops_in_tiles if family.encodes_tiles else vision.drops_in_whole_images):
        return []
    if all(not row or row[-1].end > row[-1].tiles[-1].start + row[-1].tiles[-1].tokens for row in rows):
        return []  # a marker follows each, which saves a wait for the device
    if request.prompt is not None:
        ids, real = request.prompt.ids.cpu(), request.prompt.real
    else:
        decoded = family.as_decoded(arguments, generating=False)
        ids, mask = decoded["input_ids"].cpu(), decoded.get("attention_mask")
        real = torch.ones_like(ids) if mask is None else mask[:, -ids.shape[1] :].cpu()
    lasts = ids.gather(1, (real != 0).cumsum(dim=1).argmax(dim=1, keepdim=True))[:, 0]
    is_open = (lasts == family.token_ids[modality]).repeat_interleave(len(rows) // len(ids)).tolist()
    ends = accumulate(map(len, rows))
    return [end - 1 for row, end, found in zip(rows, ends, is_open, strict=True) if row and found]


def _enter_tower(owner: Attachment, module: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
    if (running := RUNNING.get()) is None:
        request = scope_of(owner).request
        if request is None or request.plan.exact is None:
            return original(**inputs)
        with fast_linears(module):
            return (
                encode_distinct_tiles(original, inputs)
                if request.family.encodes_tiles
                else original(**inputs)
            )
    running.enter(inputs)
    with running.without_checkpointing():
        return original(**inputs)


def _run_layer(
    number: int, owner: Attachment, layer: nn.Module, original: Method, inputs: dict[str, Any]
) -> Any:
    running = RUNNING.get()
    return original(**inputs) if running is None else running.run_layer(number, original, inputs)


def _run_by_token(
    is_merger: bool, owner: Attachment, module: nn.Module, original: Method, inputs: dict[str, Any]
) -> Any:
    running = RUNNING.get()
    if not isinstance(running, PackedPass):
        return original(**inputs)
    (rows,) = inputs.values()
    return running.run_by_token(original, rows, is_merger)


def _enter_projector(module: nn.Module, args: tuple[Tensor, ...], kwargs: Any) -> None:
    if (running := RUNNING.get()) is not None and running.records:
        running.record_features(next(iter(args or kwargs.values())).detach())


def _tap(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    def named(name: str) -> Callable[..., Any]:
        return partial(tap.backend_named(module, name), **kwargs)

    own = module.config.original._attn_implementation
    if (running := RUNNING.get()) is None:
        return named(own)(query, key, value, attention_mask)
    if running.splits_attention:  # each call gets one image, so what tells them apart no longer holds
        kwargs = {name: value for name, value in kwargs.items() if name not in PACKING_ARGUMENTS}
    # FlashAttention takes no bias, so SDPA stands in.
    backend = Backend(named(own), named("eager" if own == "eager" else "sdpa"), is_fused=own != "eager")
    return running.attend(backend, query, key, value, attention_mask, kwargs["scaling"])


AttentionInterface.register(ENCODER_TAP, _tap)
