"""What the hooks on an image encoder ask of a pass, whether it takes tiles or whole images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.vision.attention import Backend
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.errors import UnsupportedError, warn
from vlmprune.models.towers import Tower
from vlmprune.plan.plan import EncoderPlan
from vlmprune.spans import ImageSpan


class EncoderPass(ABC):
    def __init__(
        self, plan: EncoderPlan, tower: Tower, images: Sequence[ImageSpan], arguments: Mapping[str, Any]
    ) -> None:
        self.method, self.records, self.records_keys = plan.vision, plan.records, plan.records_keys
        self.tower, self.images, self.last_used = tower, list(images), tower.last_used(arguments)
        self.arguments: Mapping[str, Any] = {}  # the tower's
        self.open_ended: Sequence[int] = ()  # the images whose last token ends a prompt, and so must stay
        self.decided: Tensor | None = None  # what to leave out, if `ahead.decide` has said so already
        self.splits_attention = False  # whether `attend` calls the backend once for each image
        self._masses: list[Tensor] = []
        self._last_keys: list[Tensor] = []
        self._layer = 0

    def enter(self, arguments: dict[str, Any]) -> None:
        """The tower has been called. It gets these arguments as they are left."""
        self.arguments = arguments

    @abstractmethod
    def run_layer(self, number: int, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """The layer's output on the stock grid, whatever it ran on."""

    @abstractmethod
    def attend(
        self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float
    ) -> Any: ...

    @abstractmethod
    def record_features(self, features: Tensor) -> None:
        """The projector has been called on these."""

    @abstractmethod
    def outputs(self) -> list[EncoderOutput]:
        """By image, once the encoder has run."""

    @contextmanager
    def without_checkpointing(self) -> Iterator[None]:
        """A layer that ran again in the backward pass would no longer know which patches it had."""
        layers = [x for x in self.tower.layers if x.training and getattr(x, "gradient_checkpointing", False)]
        if self.method is None or not layers or not torch.is_grad_enabled():
            yield
            return
        if any(x.requires_grad for layer in layers for x in layer.parameters()):
            message = (
                f"under {self.method.name} the image encoder's layers are not checkpointed: "
                "freeze them, if their activations do not fit"
            )
            warn(message)
        with ExitStack() as undo:
            for layer in layers:
                layer.gradient_checkpointing = False
                undo.callback(setattr, layer, "gradient_checkpointing", True)
            # Checkpointing marks a frozen encoder's embeddings as wanting a gradient, to no use.
            if not any(x.requires_grad for x in self.tower.module.parameters()):
                undo.enter_context(torch.no_grad())
            yield

    def _check_recorded(self, has_features: bool) -> None:
        if self.records and not (has_features and self._masses):
            raise UnsupportedError("this plan reads the encoder's last layer, and the model uses none")
