"""Encoding each picture once, and keeping the result on disk with the time that it took."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from vlmprune.encoding import Encoded, Features, Visual, encode, visuals_of
from vlmprune.evaluate.sweep.journal import digest
from vlmprune.models import Family

FEATURES_VERSION = 1
SAMPLED_WEIGHTS = 4096


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def model_fingerprint(model: Any) -> str:
    """Changes with the config, the dtype, the kind of device and the weights, but not with the name."""
    hashed = hashlib.sha256()
    for prefix, module in model.named_modules():
        own = [name for name, _ in module.named_parameters(recurse=False)]
        with align_module_device(module) if own else nullcontext():  # it may be offloaded
            for name in own:
                flat = getattr(module, name).flatten()
                hashed.update(
                    f"{prefix}.{name}".encode() + _bytes(flat[:: max(1, len(flat) // SAMPLED_WEIGHTS) | 1])
                )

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


class FeatureStore:
    def __init__(self, folder: Path, model: Any, family: Family, fingerprint: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.model, self.family = folder, model, family
        self.identity = digest(FEATURES_VERSION, fingerprint, transformers.__version__)
        self._is_warm = False

    def encode(self, inputs: Mapping[str, Any]) -> list[tuple[Visual, Encoded]]:
        """The pictures and videos of a batch of one."""
        return [(visual, self._stored(visual)) for visual in visuals_of(self.family, inputs)]

    def _stored(self, visual: Visual) -> Encoded:
        # The processed pixels, which show the picture and every setting that shaped it.
        content = [
            (name, x.shape, hashlib.sha256(_bytes(x)).hexdigest()) for name, x in visual.inputs.items()
        ]
        path = self.folder / f"{digest(self.identity, content)}.safetensors"
        with FileLock(path.with_suffix(".lock")):  # another process may have reached the same picture
            # A file that is missing, or that a kill cut short, is simply made again.
            with suppress(FileNotFoundError, SafetensorError):
                return _read(path, self.model.device)
            encoded = self._run_encoder(visual)
            _write(path, encoded)
            return encoded

    def _run_encoder(self, visual: Visual) -> Encoded:
        if not self._is_warm and self.model.device.type != "cpu":  # a GPU's first call takes seconds
            encode(self.model, visual)
        self._is_warm = True
        return encode(self.model, visual)


def _write(path: Path, encoded: Encoded) -> None:
    lengths = [len(x) if isinstance(x, list) else None for x in encoded.outputs]
    tensors = [x for output in encoded.outputs for x in (output if isinstance(output, list) else [output])]
    noted = {"version": FEATURES_VERSION, "seconds": encoded.seconds, "lengths": lengths}
    named = {str(i): x.cpu().contiguous().clone() for i, x in enumerate(tensors)}
    save_file(named, path, {key: json.dumps(value) for key, value in noted.items()})


def _read(path: Path, device: torch.device) -> Encoded:
    with safe_open(path, "pt") as file:
        noted = {key: json.loads(value) for key, value in file.metadata().items()}
        tensors = (file.get_tensor(str(i)).to(device) for i in range(len(file.keys())))
        outputs: list[Features] = [
            next(tensors) if length is None else [next(tensors) for _ in range(length)]
            for length in noted["lengths"]
        ]
    return Encoded(outputs, noted["seconds"])
