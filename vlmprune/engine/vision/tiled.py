"""One pass through an encoder of tiles, under a plan that acts in it or reads it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isqrt
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.stopwatch import selecting
from vlmprune.engine.vision.attention import Backend, MergedAttention
from vlmprune.engine.vision.base import EncoderPass
from vlmprune.engine.vision.dropping import dropped_patches, tile_batch
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.engine.vision.patches import PackedPatches
from vlmprune.engine.vision.pooling import by_token
from vlmprune.engine.vision.retiling import Mosaic, retiled, without_vacated
from vlmprune.engine.vision.saliency import attention_mass
from vlmprune.errors import UnsupportedError
from vlmprune.methods.vision.base import Patches, TileBatch
from vlmprune.models.towers import Tower
from vlmprune.plan.plan import EncoderPlan
from vlmprune.spans import ImageSpan


class TiledPass(EncoderPass):
    def __init__(
        self, plan: EncoderPlan, tower: Tower, images: Sequence[ImageSpan], arguments: Mapping[str, Any]
    ) -> None:
        super().__init__(plan, tower, images, arguments)
        self.features: Tensor | None = None
        self.packed: PackedPatches | None = None  # once the method has changed something
        self._merged: MergedAttention | None = None
        self._tiles: TileBatch | None = None
        self._keys: Tensor | None = None
        self._class_states: Tensor | None = None
        self._patches = 0
        self._mosaics: dict[int, Mosaic] = {}

    def enter(self, arguments: dict[str, Any]) -> None:
        super().enter(arguments)
        if self.method is not None and self.method.retiles:
            self._check_tiles(len(pixels := arguments["pixel_values"]))
            with selecting(pixels.device):
                arguments["pixel_values"], self._mosaics = retiled(self.method, self.images, pixels)

    def record_features(self, features: Tensor) -> None:
        self.features = features

    def _check_tiles(self, given: int) -> None:
        if (tiles := sum(x.squares for image in self.images for x in image.tiles)) != given:
            raise UnsupportedError(
                f"the encoder got {given} tiles, and the prompt's images have {tiles}: "
                "pass pixels for just the images in the prompt; "
                "and in a family of your own, give one Tile for each tile that is encoded"
            )

    def _begin(self, hidden: Tensor, mask: Tensor | None) -> None:
        self._check_tiles(len(hidden))
        if mask is not None and not (mask == (not mask.is_floating_point())).all():
            raise UnsupportedError("this plan acts in the image encoder, and cannot for tiles with padding")
        self._patches = hidden.shape[1]
        if self.method is None:
            return
        batch = tile_batch(self.images, self.arguments["pixel_values"].detach())
        with selecting(hidden.device), torch.no_grad():
            skipped = self.method.skipped(batch) if self.decided is None else self.decided.all(dim=1)
        encoded = ~without_vacated(skipped, self.images, self._mosaics)
        self._tiles = batch.only(encoded)
        if not encoded.all():
            self.packed = PackedPatches(hidden, encoded)
        if self.method.drops_in_tiles:
            with selecting(hidden.device), torch.no_grad():
                if (dropped := self.decided) is None:
                    dropped = dropped_patches(self.method, batch, self.images, self._patches, self.open_ended)
            if dropped.any():
                self.packed = self.packed or PackedPatches(hidden, encoded)
                self.packed.drop(dropped[encoded])
                self._merged = MergedAttention(self.packed.packing, self.packed.sizes)

    def run_layer(self, number: int, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        hidden, self._layer = inputs["hidden_states"], number
        if number == 0:
            self._begin(hidden, inputs.get("attention_mask"))
        if self.method is not None:
            with selecting(hidden.device):
                self._merge(hidden)
        if self.packed is None:  # as stock, rounding included
            output = forward(**inputs)
        else:
            unmasked = {"attention_mask": None} if "attention_mask" in inputs else {}
            output = self.packed.advance(
                forward(**{**inputs, **unmasked, "hidden_states": self.packed.batch()})
            )
        if self.records_keys and number == self.last_used and self._patches > isqrt(self._patches) ** 2:
            self._class_states = output[:, 0].detach().clone()
        return output

    def _merge(self, hidden: Tensor) -> None:
        assert self.method is not None and self._tiles is not None
        if not self.method.merges_before(self._layer):
            return
        packed = self.packed or PackedPatches(hidden, torch.ones(len(hidden), dtype=torch.bool), self._layer)
        patches = Patches(
            self._tiles,
            self._layer,
            len(self.tower.layers),
            isqrt(self._patches),
            self._patches - isqrt(self._patches) ** 2,
            packed.packing.padded(packed.hidden).detach(),
            None if self._keys is None else packed.packing.padded(self._keys),
        )
        with torch.no_grad():
            groups = self.method.groups(patches)
        if groups is not None:
            packed.merge(groups)
            self.packed = packed
            self._merged = MergedAttention(packed.packing, packed.sizes) if packed.is_merged else None

    def attend(
        self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float
    ) -> Any:
        if self.method is not None and self.method.reads_keys:
            self._keys = key.detach().mean(dim=1).flatten(0, 1)
        if self._merged is None:
            output = backend.stock(query, key, value, mask)
        else:
            output = self._merged.attend(backend, query, key, value, scale)
        if self.records and self._layer == self.last_used:
            with selecting(query.device):
                self._record_attention(query.detach(), key.detach(), scale)
        return output

    def _record_attention(self, query: Tensor, key: Tensor, scale: float) -> None:
        has_class_token = self._patches > isqrt(self._patches) ** 2
        if self._merged is None:
            mass = attention_mass(query, key, scale, has_class_token)
        else:
            mass = self._merged.mass(query, key, scale, has_class_token)
        self._masses.append((mass if self.packed is None else self.packed.by_patch(mass)).flatten())
        if self.records_keys:
            keys = key.mean(dim=1, dtype=torch.float32)
            self._last_keys.append(keys if self.packed is None else self.packed.on_grid(keys.flatten(0, 1)))

    def outputs(self) -> list[EncoderOutput]:
        self._check_recorded(self.features is not None)
        with selecting(torch.device("cpu") if self.features is None else self.features.device):
            return list(self._tiled_outputs())

    def _tiled_outputs(self) -> Iterator[EncoderOutput]:
        counts = [sum(tile.squares for tile in image.tiles) for image in self.images]
        effort = torch.ones(sum(counts), self._patches)
        if self.packed is not None:
            effort = self.packed.work() / len(self.tower.layers)
        shares = by_token(self.images, torch.stack([(effort == 0).float(), effort], dim=2))
        features: Sequence[Any] = [None] * len(counts)
        saliency = keys = classes = features
        if self.features is not None:
            features = by_token(self.images, self.features)
            masses = torch.cat(self._masses).view(len(effort), -1, 1)
            saliency = [x[:, 0] for x in by_token(self.images, masses, summed=True)]
            if self.records_keys:
                keys, states = by_token(self.images, torch.cat(self._last_keys)), self._class_states
                if states is not None and self.features.shape[1:] == (self._patches - 1, states.shape[1]):
                    classes = states.split(counts)
        for number, own in enumerate(effort.split(counts)):
            yield EncoderOutput(
                skipped=shares[number][:, 0] > 0,
                effort=shares[number][:, 1],
                tiles=len(own),
                tiles_encoded=int(own.any(dim=1).sum()),
                patches=own.numel(),
                patches_layer_average=float(own.sum()),
                mosaic=list(self._mosaics[number]) if number in self._mosaics else None,
                features=features[number],
                saliency=saliency[number],
                keys=keys[number],
                class_features=classes[number],
            )
