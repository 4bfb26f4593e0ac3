"""One pass through the image encoder, under a plan that acts in it or reads it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isqrt
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.scores import encoder_attention_mass
from vlmprune.engine.stopwatch import selecting
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.engine.vision.patches import PackedPatches
from vlmprune.errors import UnsupportedError
from vlmprune.methods.vision.base import Patches, TileBatch
from vlmprune.models.towers import Tower
from vlmprune.plan import EncoderPlan
from vlmprune.spans import ImageSpan


class EncoderPass:
    def __init__(
        self, plan: EncoderPlan, tower: Tower, images: Sequence[ImageSpan], arguments: Mapping[str, Any]
    ) -> None:
        """`arguments` are those of the tower's entry."""
        self.method, self.records = plan.vision, plan.records
        self.tower, self.images, self.last_used = tower, list(images), tower.last_used(arguments)
        self.arguments: Mapping[str, Any] = {}  # the tower's
        self.features: Tensor | None = None
        self.packed: PackedPatches | None = None  # once the method has changed something
        self._tiles: TileBatch | None = None
        self._keys: Tensor | None = None
        self._masses: list[Tensor] = []
        self._layer = self._patches = 0

    def _begin(self, hidden: Tensor, mask: Tensor | None) -> None:
        tiles = [(n, x) for n, image in enumerate(self.images) for x in image.tiles for _ in range(x.squares)]
        if len(tiles) != len(hidden):
            raise UnsupportedError(
                f"the encoder got {len(hidden)} tiles, and the prompt's images have {len(tiles)}: "
                "pass pixels for just the images in the prompt; "
                "and in a family of your own, give one Tile for each tile that is encoded"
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
        batch = TileBatch(self.arguments["pixel_values"].detach(), images, thumbnails.bool())
        with selecting(hidden.device), torch.no_grad():
            encoded = ~self.method.skipped(batch)
        self._tiles = batch.only(encoded)
        if not encoded.all():
            self.packed = PackedPatches(hidden, encoded)

    def run_layer(self, number: int, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        hidden, self._layer = inputs["hidden_states"], number
        if number == 0 and not self.tower.is_packed:
            self._begin(hidden, inputs.get("attention_mask"))
        if self.method is not None:
            with selecting(hidden.device):
                self._merge(hidden)
        if self.packed is None:  # as stock, rounding included
            return forward(**inputs)
        unmasked = {"attention_mask": None} if "attention_mask" in inputs else {}
        return self.packed.advance(forward(**{**inputs, **unmasked, "hidden_states": self.packed.batch()}))

    def _merge(self, hidden: Tensor) -> None:
        assert self.method is not None and self._tiles is not None
        if not self.method.merges_before(self._layer):
            return
        packed = self.packed or PackedPatches(hidden, torch.ones(len(hidden), dtype=torch.bool))
        patches = Patches(
            self._tiles,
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
        if self.records and self._layer == self.last_used:
            with selecting(query.device):
                self._record_attention(parts, biases, scale)
        return outputs[0] if len(outputs) == 1 else (torch.cat([x[0] for x in outputs], dim=1), None)

    def _record_attention(self, parts: Sequence[Any], biases: Sequence[Tensor | None], scale: float) -> None:
        packed, has_class_token = self.packed, self._patches > isqrt(self._patches) ** 2
        is_merged = packed is not None and packed.is_merged
        mass = torch.cat(
            [
                encoder_attention_mass(
                    q[:, :, :1] if has_class_token else q, k, bias if is_merged else None, scale
                ).flatten()
                for (q, k, _), bias in zip(parts, biases, strict=True)
            ]
        )
        self._masses.append(mass if packed is None else packed.by_patch(packed.padded(mass)).flatten())

    def outputs(self) -> list[EncoderOutput]:
        if self.records and (self.features is None or not self._masses):
            raise UnsupportedError("this plan reads the encoder's last layer, and the model uses none")
        with selecting(torch.device("cpu") if self.features is None else self.features.device):
            return list(self._packed_outputs() if self.tower.is_packed else self._tiled_outputs())

    def _packed_outputs(self) -> Iterator[EncoderOutput]:
        assert self.tower.token_order is not None and self.features is not None
        order, counts = self.tower.token_order(self.arguments), [image.tokens for image in self.images]
        saliency = torch.cat(self._masses).view(len(order), -1).sum(dim=1)
        parts = (x[order.to(x.device)].split(counts) for x in (self.features, saliency))
        for count, features, mass in zip(counts, *parts, strict=True):
            yield EncoderOutput(
                torch.zeros(count, dtype=torch.bool), torch.ones(count), features=features, saliency=mass
            )

    def _tiled_outputs(self) -> Iterator[EncoderOutput]:
        counts = [sum(tile.squares for tile in image.tiles) for image in self.images]
        effort = torch.ones(sum(counts), self._patches)
        if self.packed is not None:
            effort = (self.packed.among_all(self.packed.work) / len(self.tower.layers)).cpu()
        read: list[Any] = [None] * len(counts)
        if self.features is not None:
            saliency = torch.cat(self._masses).view(len(effort), -1, 1)
            read = list(zip(self.features.split(counts), saliency.split(counts), strict=True))
        for image, own, seen in zip(self.images, effort.split(counts), read, strict=True):
            yield EncoderOutput(
                skipped=_by_token(image, (own == 0).float()[..., None])[:, 0] > 0,
                effort=_by_token(image, own[..., None])[:, 0],
                tiles=len(own),
                tiles_encoded=int(own.any(dim=1).sum()),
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
