"""Encoding each image once, and keeping the result on disk with the time that it took."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from vlmprune.encoding import Encoded, Features, Visual, encode, encoder_part, tensor_bytes
from vlmprune.engine.trace import Trace
from vlmprune.evaluate.sweep.journal import digest
from vlmprune.models import Family
from vlmprune.plan import Plan

FEATURES_VERSION = 1
SAMPLED_WEIGHTS = 4096


def model_fingerprint(model: Any) -> str:
    """Changes with the config, the dtype, the kind of device and the weights, but not with the name."""
    hashed = hashlib.sha256()
    for prefix, module in model.named_modules():
        own = [name for name, _ in module.named_parameters(recurse=False)]
        with align_module_device(module) if own else nullcontext():  # it may be offloaded
            for name in own:
                flat = getattr(module, name).flatten()
                hashed.update(
                    f"{prefix}.{name}".encode()
                    + tensor_bytes(flat[:: max(1, len(flat) // SAMPLED_WEIGHTS) | 1])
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
    def __init__(
        self, folder: Path, model: Any, family: Family, fingerprint: str, plans: Sequence[Plan] = ()
    ) -> None:
        """If any of the `plans` to come reads the stock encoder, one pass serves it and all the others."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.model, self.family = folder, model, family
        self.identity = digest(FEATURES_VERSION, fingerprint, transformers.__version__)
        self._reader = next((x for x in map(encoder_part, plans) if x and x.vision is None), None)
        self._is_warm = False

    def encode(self, visual: Visual, plan: Plan | None = None) -> Encoded:
        """`plan` is an `encoder_part`."""
        changes = [repr(plan)] if plan and plan.vision else []
        path = self.folder / f"{digest(self.identity, visual.content, *changes)}.safetensors"
        with FileLock(path.with_suffix(".lock")):  # another process may have reached the same image
            encoded = None
            # A file that is missing, or that a kill cut short, is simply made again.
            with suppress(FileNotFoundError, SafetensorError):
                encoded = _read(path, self.model.device)
            if encoded is None or (plan is not None and not encoded.traces):
                encoded = self._run_encoder(visual, plan or self._reader)
                _write(path, encoded)
        return encoded if plan else Encoded(encoded.outputs, encoded.seconds - encoded.selection_seconds)

    def _run_encoder(self, visual: Visual, plan: Plan | None) -> Encoded:
        if not self._is_warm and self.model.device.type != "cpu":  # a GPU's first call takes seconds
            encode(self.model, visual, plan)
        self._is_warm = True
        return encode(self.model, visual, plan)


def _write(path: Path, encoded: Encoded) -> None:
    lengths = [len(x) if isinstance(x, list) else None for x in encoded.outputs]
    tensors = [x for output in encoded.outputs for x in (output if isinstance(output, list) else [output])]
    noted = {"version": FEATURES_VERSION, "seconds": encoded.seconds, "lengths": lengths}
    named = {str(i): x for i, x in enumerate(tensors)}
    traces: list[dict[str, Any]] = [{} for _ in encoded.traces]
    for i, trace in enumerate(encoded.traces):
        for name, value in vars(trace).items():
            if isinstance(value, torch.Tensor):
                named[f"trace {i} {name}"] = value
            else:
                traces[i][name] = value
    noted |= {"traces": traces, "selection_seconds": encoded.selection_seconds}
    copies = {name: x.cpu().contiguous().clone() for name, x in named.items()}
    save_file(copies, path, {key: json.dumps(value) for key, value in noted.items()})


def _read(path: Path, device: torch.device) -> Encoded:
    with safe_open(path, "pt") as file:
        noted = {key: json.loads(value) for key, value in file.metadata().items()}
        tensors = (file.get_tensor(str(i)).to(device) for i in count())
        outputs: list[Features] = [
            next(tensors) if length is None else [next(tensors) for _ in range(length)]
            for length in noted["lengths"]
        ]
        traces = [
            Trace(
                **own,
                **{
                    x.name: file.get_tensor(f"trace {i} {x.name}") for x in fields(Trace) if x.name not in own
                },
            )
            for i, own in enumerate(noted.get("traces", ()))
        ]
    return Encoded(outputs, noted["seconds"], traces, noted.get("selection_seconds", 0.0))
