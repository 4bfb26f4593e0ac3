"""The hooks on a model's image encoder. They are attached when a plan first needs them."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, nn

from vlmprune.engine import tap
from vlmprune.engine.encoder import Encoding
from vlmprune.engine.layout import Located
from vlmprune.engine.request import Request
from vlmprune.engine.trace import TRACES
from vlmprune.engine.wrapping import Wrappers, setting
from vlmprune.models import Family
from vlmprune.models.base import VIDEO

_ENCODING: ContextVar[Encoding | None] = ContextVar("encoding", default=None)
ENCODER_TAP = "vlmprune_encoder"


class TowerHooks:
    def __init__(self, family: Family, current: Callable[[], tuple[Request, Located] | None]) -> None:
        """`current` gives this thread's request and its images, if its plan needs the encoder."""
        self.current, self.wrappers = current, Wrappers()
        self.towers = {modality: family.tower(modality) for modality in family.token_ids}
        self.hooks, self.tapped = [], []
        for modality, tower in self.towers.items():
            self.wrappers.wrap(*tower.entry, partial(self._encode, modality))
        for tower in {tower.module: tower for tower in self.towers.values()}.values():
            self.wrappers.wrap(tower.module, "forward", _enter_tower)
            # A flat encoder is only read, and would lose FlashAttention's packing in a tapped layer.
            first = 0 if tower.token_order is None else len(tower.layers) - 1
            for number in range(first, len(tower.layers)):
                self.wrappers.wrap(tower.layers[number], "forward", partial(_run_layer, number))
                tap.attach(tower.attentions[number], ENCODER_TAP)
                self.tapped.append(tower.attentions[number])
        for projector in {tower.projector for tower in self.towers.values()}:
            self.hooks.append(projector.register_forward_pre_hook(_enter_projector))

    def remove(self) -> None:
        self.wrappers.remove()
        for hook in self.hooks:
            hook.remove()
        for attention in self.tapped:
            tap.detach(attention)

    def _encode(self, modality: str, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        # One modality's entry may call the other's.
        if _ENCODING.get() is not None or (current := self.current()) is None:
            return original(**inputs)
        (request, rows), tower = current, self.towers[modality]
        assert request.plan is not None
        repeats = len(rows) // (request.prompts or len(rows))
        own = [
            (row // repeats, image)
            for row, images in enumerate(rows)
            for image in images
            if (image.frame is not None) == (modality == VIDEO)
        ]
        encoding = Encoding(request.plan, tower, [image for _, image in own], tower.last_used(inputs))
        with setting(_ENCODING, encoding):
            output = original(**inputs)
        traces = encoding.traces() if encoding.arguments else getattr(output, TRACES, [])
        request.traces.update(zip([(row, image.start) for row, image in own], traces, strict=False))
        return output


def _enter_tower(original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    if (encoding := _ENCODING.get()) is not None:
        encoding.arguments = inputs
    return original(**inputs)


def _run_layer(number: int, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    encoding = _ENCODING.get()
    return original(**inputs) if encoding is None else encoding.run_layer(number, original, inputs)


def _enter_projector(module: nn.Module, args: tuple[Tensor, ...]) -> None:
    if (encoding := _ENCODING.get()) is not None and encoding.reads:
        encoding.features = args[0].detach()


def _tap(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    own = module.config.original._attn_implementation

    def backend(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
        # FlashAttention takes no bias, so SDPA stands in.
        name = own if mask is attention_mask or own == "eager" else "sdpa"
        return tap.backend_named(module, name)(query, key, value, mask, **kwargs)

    if (encoding := _ENCODING.get()) is None:
        return backend(query, key, value, attention_mask)
    return encoding.attend(backend, query, key, value, attention_mask, kwargs["scaling"])


tap.FUNCTIONS[ENCODER_TAP] = _tap
