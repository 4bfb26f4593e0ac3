"""The hooks on a model's image encoder. They are attached when a plan first needs them."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from vlmprune.engine.hf import tap
from vlmprune.engine.hf.wrapping import Wrappers, setting
from vlmprune.engine.layout import images_to_encode
from vlmprune.engine.request import Request
from vlmprune.engine.vision.encoder import EncoderPass
from vlmprune.engine.vision.outputs import OUTPUTS_ATTRIBUTE
from vlmprune.models.base import VIDEO, Family

RUNNING: ContextVar[EncoderPass | None] = ContextVar("encoder pass", default=None)
ENCODER_TAP = "vlmprune_encoder"


class EncoderHooks:
    def __init__(self, family: Family, current: Callable[[], tuple[Request | None, Any]]) -> None:
        """`current` gives this thread's request, and the arguments of its forward if that has begun."""
        self.current, self.wrappers = current, Wrappers()
        towers = {modality: family.tower(modality) for modality in family.token_ids}
        self.hooks, self.tapped = [], []
        for modality, tower in towers.items():
            self.wrappers.wrap(*tower.entry, partial(self._encode, modality))
        for tower in {tower.module: tower for tower in towers.values()}.values():
            self.wrappers.wrap(tower.module, "forward", _enter_tower)
            # A packed encoder is only read, and would lose FlashAttention's packing in a tapped layer.
            for number in range(len(tower.layers) - 1 if tower.is_packed else 0, len(tower.layers)):
                self.wrappers.wrap(tower.layers[number], "forward", partial(_run_layer, number))
                tap.attach(tower.attentions[number], ENCODER_TAP)
                self.tapped.append(tower.attentions[number])
        for projector in {tower.projector for tower in towers.values()}:
            self.hooks.append(projector.register_forward_pre_hook(_enter_projector))

    def remove(self) -> None:
        self.wrappers.remove()
        for hook in self.hooks:
            hook.remove()
        for attention in self.tapped:
            tap.detach(attention)

    def _encode(self, modality: str, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        request, arguments = self.current()
        # One modality's entry may call the other's.
        if RUNNING.get() is not None or request is None or (plan := request.plan.encoder) is None:
            return original(**inputs)
        rows, tower = images_to_encode(request, arguments), request.family.tower(modality)
        own = [
            (row // request.copies(len(rows)), image)
            for row, images in enumerate(rows)
            for image in images
            if (image.frame is not None) == (modality == VIDEO)
        ]
        running = EncoderPass(plan, tower, [image for _, image in own], inputs)
        with setting(RUNNING, running):
            features = original(**inputs)
        outputs = running.outputs() if running.arguments else getattr(features, OUTPUTS_ATTRIBUTE, [])
        request.encoder_outputs.update(zip([(row, image.start) for row, image in own], outputs, strict=False))
        return features


def _enter_tower(original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    if (running := RUNNING.get()) is not None:
        running.arguments = inputs
    return original(**inputs)


def _run_layer(number: int, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    running = RUNNING.get()
    return original(**inputs) if running is None else running.run_layer(number, original, inputs)


def _enter_projector(module: nn.Module, args: tuple[Tensor, ...]) -> None:
    if (running := RUNNING.get()) is not None and running.records:
        running.features = args[0].detach()


def _tap(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    own = module.config.original._attn_implementation

    def backend(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
        # FlashAttention takes no bias, so SDPA stands in.
        name = own if mask is attention_mask or own == "eager" else "sdpa"
        return tap.backend_named(module, name)(query, key, value, mask, **kwargs)

    if (running := RUNNING.get()) is None:
        return backend(query, key, value, attention_mask)
    return running.attend(backend, query, key, value, attention_mask, kwargs["scaling"])


AttentionInterface.register(ENCODER_TAP, _tap)
