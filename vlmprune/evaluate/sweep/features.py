"""Encoding each picture once, and keeping the result on disk with the time that it took."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlmprune.evaluate.sweep.journal import digest
from vlmprune.models import Family
from vlmprune.timing import clock

FEATURES_VERSION = 1
SAMPLED_WEIGHTS = 4096


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def model_fingerprint(model: Any) -> str:
    """Changes with the config, the dtype, the kind of device and the weights, but not with the name."""
    hashed = hashlib.sha256()
    for name, weights in model.state_dict().items():
        flat = weights.flatten()
        hashed.update(name.encode() + _bytes(flat[:: max(1, len(flat) // SAMPLED_WEIGHTS) | 1]))

    def settings(config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        return {
            str(k): settings(v)
            for k, v in config.items()
            if k not in ("_name_or_path", "transformers_version")
        }

    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type
    return digest(
        hashed.hexdigest(), settings(json.loads(model.config.to_json_string())), model.dtype, device
    )


@dataclass(frozen=True)
class Encoded:
    features: torch.Tensor  # [tokens, width]
    seconds: float
    listed: bool  # whether this transformers hands features over in a list


class FeatureStore:
    def __init__(self, folder: Path, model: Any, family: Family, fingerprint: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.model, self.family = folder, model, family
        self.identity = digest(FEATURES_VERSION, fingerprint, transformers.__version__)
        self._is_warm = False

    def encode(self, inputs: Mapping[str, Any]) -> list[Encoded]:
        """The pictures of a batch of one."""
        ids, encoded, first = inputs["input_ids"][0].tolist(), [], 0
        for image in self.family.locate(ids, 0, self.family.tile_tokens(inputs)):
            encoded.append(
                self._picture(self.family.tile_inputs(inputs, slice(first, first + len(image.tiles))))
            )
            first += len(image.tiles)
        return encoded

    def _picture(self, pixels: dict[str, torch.Tensor]) -> Encoded:
        # The processed pixels, which show the picture and every setting that shaped it.
        content = [(name, x.shape, hashlib.sha256(_bytes(x)).hexdigest()) for name, x in pixels.items()]
        path = self.folder / f"{digest(self.identity, content)}.safetensors"
        with FileLock(path.with_suffix(".lock")):  # another process may have reached the same picture
            # A file that is missing, or that a kill cut short, is simply made again.
            with suppress(FileNotFoundError, SafetensorError), safe_open(path, "pt") as file:
                noted = file.metadata()
                features = file.get_tensor("features").to(self.model.device)
                return Encoded(features, float(noted["seconds"]), noted["listed"] == "True")
            encoded = self._run_encoder(pixels)
            noted = {"version": FEATURES_VERSION, "seconds": encoded.seconds, "listed": encoded.listed}
            save_file(
                {"features": encoded.features.cpu()}, path, {key: str(value) for key, value in noted.items()}
            )
            return encoded

    @torch.no_grad()
    def _run_encoder(self, pixels: dict[str, torch.Tensor]) -> Encoded:
        encoder = self.model.base_model.get_image_features
        if not self._is_warm and self.model.device.type != "cpu":  # a GPU's first call takes seconds
            encoder(**pixels, return_dict=True)
        self._is_warm = True
        began = clock(self.model.device)
        output = encoder(**pixels, return_dict=True).pooler_output
        seconds = clock(self.model.device) - began
        listed = not isinstance(output, torch.Tensor)
        return Encoded(
            (torch.cat(list(output)) if listed else output).flatten(0, -2).contiguous(), seconds, listed
        )

    @contextmanager
    def replaying(self, encoded: list[Encoded]) -> Iterator[None]:
        """Make the model's encoder return these features, for a batch of one."""
        base = self.model.base_model

        @wraps(base.get_image_features)  # generate reads its signature
        def replay(pixel_values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            features = torch.cat([picture.features for picture in encoded])
            # Up to 5.17, beams repeat the pixels before they reach the encoder.
            repeats = max(1, pixel_values.shape[:-3].numel() * self.family.tile_tokens({}) // len(features))
            rows = [features] * repeats
            return BaseModelOutputWithPooling(pooler_output=rows if encoded[0].listed else torch.stack(rows))

        base.get_image_features = replay
        try:
            yield
        finally:
            del base.get_image_features
