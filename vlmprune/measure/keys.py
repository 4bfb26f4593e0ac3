"""The keys under which answers and encoded features are stored. They must not change between releases."""

import hashlib
import json
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from vlmprune.plan.plan import Plan

SAMPLED_WEIGHTS = 4096


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def tensor_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def plan_key(plan: Plan | None) -> Any:
    """The identity of a fitted plan, by which every store knows it.

    Options at their defaults are left out, so that a new option invalidates nothing. Each method's
    `revision` is included, and so is the source of a user's method, so a changed algorithm reuses nothing.
    """
    if plan is None:
        return "None"
    return [[x.name, x.revision, x.changed_options(), *x.source_digests] for x in plan.methods]


def plan_text(plan: Plan | None) -> str:
    """The plan's key in a form that people can read, such as `tome+fastv(keep=0.25)`."""
    parts = []
    for name, revision, changed, *sources in plan_key(plan) if plan else ():
        changed |= {"revision": revision} if revision > 1 else {}
        changed |= {"source": digest(sources)[:12]} if sources else {}
        options = ", ".join(f"{option}={value}" for option, value in sorted(changed.items()))
        parts.append(f"{name}({options})" if options else name)
    return "+".join(parts) or "none"


def weights_digest(model: Any) -> str:
    """A digest of a sample of every parameter."""
    from accelerate.utils import align_module_device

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
    return hashed.hexdigest()


def model_fingerprint(model: Any) -> str:
    """Changes with the config, the dtype, the kind of device and the weights, but not with the name."""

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
        weights_digest(model), settings(json.loads(model.config.to_json_string())), model.dtype, device
    )
