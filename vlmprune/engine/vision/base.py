"""What the hooks on an image encoder ask of a pass, whether it takes tiles or whole images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.vision.attention import Backend
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.errors import UnsupportedError
from vlmprune.models.towers import Tower
from vlmprune.plan import EncoderPlan
from vlmprune.spans import ImageSpan


class EncoderPass(ABC):
    def __init__(
        self, plan: EncoderPlan, tower: Tower, images: Sequence[ImageSpan], arguments: Mapping[str, Any]
    ) -> None:
        self.method, self.records = plan.vision, plan.records
        self.tower, self.images, self.last_used = tower, list(images), tower.last_used(arguments)
        self.arguments: Mapping[str, Any] = {}  # the tower's
        self.open_ended: Sequence[int] = ()  # the images whose last token ends a prompt, and so must stay
        self.splits_attention = False  # whether `attend` calls the backend once for each image
        self._masses: list[Tensor] = []
        self._layer = 0

    def enter(self, arguments: Mapping[str, Any]) -> None:
        """The tower has been called."""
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

    def _refuse_checkpointing(self) -> None:
        assert self.method is not None
        first = self.tower.layers[0]
        if torch.is_grad_enabled() and first.training and getattr(first, "gradient_checkpointing", False):
            raise UnsupportedError(
                f"{self.method.name} cannot run under the encoder's gradient checkpointing"
            )

    def _check_recorded(self, has_features: bool) -> None:
        if self.records and not (has_features and self._masses):
            raise UnsupportedError("this plan reads the encoder's last layer, and the model uses none")
