"""One pass through the image encoder, under a plan that acts in it or reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isqrt
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.attention import received_from_all
from vlmprune.engine.patches import Packed
from vlmprune.engine.request import Request
from vlmprune.engine.stopwatch import selecting
from vlmprune.engine.trace import Trace
from vlmprune.errors import UnsupportedError
from vlmprune.methods.vision.base import Patches, Squares
from vlmprune.models.towers import Tower
from vlmprune.plan import Plan
from vlmprune.spans import ImageSpan, SpanMap


def traces_for(request: Request, spans: SpanMap) -> list[list[Trace]]:
    """By row and image; none unless the plan needs them."""
    assert request.plan is not None
    if not request.plan.needs_encoder:
        return [[] for _ in spans.images]
    repeats = len(spans.images) // (request.prompts or len(spans.images))
    try:
        return [[request.traces[i // repeats, x.start] for x in row] for i, row in enumerate(spans.images)]
    except KeyError:
        raise UnsupportedError(
            f"{request.plan} needs to run the image encoder itself: pass the pixels, not encoded features"
        ) from None


class Encoding:
    def __init__(self, plan: Plan, tower: Tower, images: Sequence[ImageSpan], last_used: int) -> None:
        self.method, self.reads = plan.vision, plan.tokens is not None and plan.tokens.reads_encoder
        self.tower, self.images, self.last_used = tower, list(images), last_used
        self.arguments: Mapping[str, Any] = {}  # the tower's
        self.features: Tensor | None = None
        self.packed: Packed | None = None  # once the method has changed something
        self._squares: Squares | None = None
        self._keys: Tensor | None = None
        self._received: list[Tensor] = []
        self._layer = self._patches = 0

    def _begin(self, hidden: Tensor, mask: Tensor | None) -> None:
        tiles = [(n, x) for n, image in enumerate(self.images) for x in image.tiles for _ in range(x.squares)]
        if len(tiles) != len(hidden):
            raise UnsupportedError(
                f"the encoder got {len(hidden)} tiles, and the prompt's images have {len(tiles)}: "
                "pass pixels for just the images in the prompt"
            )
        if mask is not None and not (mask == mask.new_tensor(not mask.is_floating_point())).all():
            raise UnsupportedError("this plan acts in the image encoder, and cannot for tiles with padding")
        self._patches = hidden.shape[1]
        if self.method is None:
            return
        first = self.tower.layers[0]
        if torch.is_grad_enabled() and first.training and getattr(first, "gradient_checkpointing", False):
            raise UnsupportedError(
                f"{self.method.name} cannot run under the encoder's gradient checkpointing"
            )
        images, thumbnails = torch.tensor([(n, x.thumbnail) for n, x in tiles]).unbind(dim=1)
        squares = Squares(self.arguments["pixel_values"].detach(), images, thumbnails.bool())
        with selecting(hidden.device), torch.no_grad():
            encoded = ~self.method.skipped(squares)
        self._squares = squares.only(encoded)
        if not encoded.all():
            self.packed = Packed(hidden, encoded)

    def run_layer(self, number: int, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        hidden, self._layer = inputs["hidden_states"], number
        if number == 0 and self.tower.token_order is None:
            self._begin(hidden, inputs.get("attention_mask"))
        if self.method is not None:
            with selecting(hidden.device):
                self._merge(hidden)
        if self.packed is None:  # as stock, rounding included
            return forward(**inputs)
        unmasked = {"attention_mask": None} if "attention_mask" in inputs else {}
        return self.packed.advance(forward(**{**inputs, **unmasked, "hidden_states": self.packed.batch()}))

    def _merge(self, hidden: Tensor) -> None:
        assert self.method is not None and self._squares is not None
        if not self.method.merges_before(self._layer):
            return
        packed = self.packed or Packed(hidden, torch.ones(len(hidden), dtype=torch.bool))
        patches = Patches(
            self._squares,
            self._layer,
            len(self.tower.layers),
            isqrt(self._patches),
            self._patches - isqrt(self._patches) ** 2,
            packed.padded(packed.hidden).detach(),
            None if self._keys is None else packed.padded(self._keys),
        )
        with torch.no_grad():
            groups = self.method.groups(patches)
        if groups is not None:
            if self.packed is None:
                packed.work += self._layer
            self.packed = packed
            packed.merge(groups)

    def attend(
        self, backend: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float
    ) -> Any:
        packed, biases = self.packed, [mask]
        if self.method is not None and self.method.reads_keys:
            self._keys = key.detach().mean(dim=1).flatten(0, 1)
        parts = [(query, key, value)]
        if packed is not None and packed.is_merged:
            # A merged token counts for all of its patches.
            biases = [packed.sizes.log().to(query.device, query.dtype)[:, None, None]]
            if packed.is_ragged:
                parts = list(zip(*(x.split(packed.lengths, dim=2) for x in parts[0]), strict=True))
                biases = [x[None, ..., :n] for x, n in zip(biases[0], packed.lengths, strict=True)]
        outputs = [backend(*part, bias) for part, bias in zip(parts, biases, strict=True)]
        if self.reads and self._layer == self.last_used:
            with selecting(query.device):
                self._note_attention(parts, biases, scale)
        return outputs[0] if len(outputs) == 1 else (torch.cat([x[0] for x in outputs], dim=1), None)

    def _note_attention(self, parts: Sequence[Any], biases: Sequence[Tensor | None], scale: float) -> None:
        packed, has_class_token = self.packed, self._patches > isqrt(self._patches) ** 2
        is_merged = packed is not None and packed.is_merged
        received = torch.cat(
            [
                received_from_all(
                    q[:, :, :1] if has_class_token else q, k, bias if is_merged else None, scale
                ).flatten()
                for (q, k, _), bias in zip(parts, biases, strict=True)
            ]
        )
        self._received.append(
            received if packed is None else packed.by_patch(packed.padded(received)).flatten()
        )

    def traces(self) -> list[Trace]:
        if self.reads and (self.features is None or not self._received):
            raise UnsupportedError("this plan reads the encoder's last layer, and the model uses none")
        with selecting(torch.device("cpu") if self.features is None else self.features.device):
            return list(self._traces_of_squares() if self.tower.token_order is None else self._flat_traces())

    def _flat_traces(self) -> Iterator[Trace]:
        assert self.tower.token_order is not None and self.features is not None
        order, counts = self.tower.token_order(self.arguments), [image.tokens for image in self.images]
        saliency = torch.cat(self._received).view(len(order), -1).sum(dim=1)
        parts = (x[order.to(x.device)].split(counts) for x in (self.features, saliency))
        for count, features, received in zip(counts, *parts, strict=True):
            yield Trace(
                torch.zeros(count, dtype=torch.bool), torch.ones(count), features=features, saliency=received
            )

    def _traces_of_squares(self) -> Iterator[Trace]:
        counts = [sum(tile.squares for tile in image.tiles) for image in self.images]
        effort = torch.ones(sum(counts), self._patches)
        if self.packed is not None:
            effort = (self.packed.among_all(self.packed.work) / len(self.tower.layers)).cpu()
        read: list[Any] = [None] * len(counts)
        if self.features is not None:
            saliency = torch.cat(self._received).view(len(effort), -1, 1)
            read = list(zip(self.features.split(counts), saliency.split(counts), strict=True))
        for image, own, seen in zip(self.images, effort.split(counts), read, strict=True):
            yield Trace(
                skipped=_by_token(image, (own == 0).float()[..., None])[:, 0] > 0,
                effort=_by_token(image, own[..., None])[:, 0],
                squares=len(own),
                squares_encoded=int(own.any(dim=1).sum()),
                patches=own.numel(),
                patches_layer_average=float(own.sum()),
                features=seen and _by_token(image, seen[0]),
                saliency=seen and _by_token(image, seen[1], summed=True)[:, 0],
            )


def _by_token(image: ImageSpan, patches: Tensor, summed: bool = False) -> Tensor:
    parts = []
    for tile, own in zip(image.tiles, patches.split([tile.squares for tile in image.tiles]), strict=True):
        covered = isqrt(own.shape[1]) ** 2 if tile.source is None else tile.source[2] * tile.source[3]
        parts.append(tile.pooled(own) * (covered / max(1, tile.rows * tile.columns) if summed else 1))
    return torch.cat(parts)
