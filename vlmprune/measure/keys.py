"""The keys under which answers and encoded features are stored. They must not change between releases."""

import hashlib
import json
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from vlmprune.methods import Method
from vlmprune.plan.plan import Plan

SAMPLED_WEIGHTS = 4096
_TOKENS, _CACHE = "k keep positions", "budget decode schedule"
# Release 0.1.0 keyed by the plan's repr: these classes, with these options. Never edit this table.
_FIRST_RELEASE = {
    "Ink": "photo_tiles blank",
    "Tiles": "photo_tiles",
    "ToMe": "patches",
    **dict.fromkeys(("Novel", "DivPrune", "PyramidDrop", "Feather", "EVS", "Grid"), _TOKENS),
    "FastV": f"{_TOKENS} r query",
    "SCOPE": f"{_TOKENS} saliency",
    "MMTok": f"{_TOKENS} text_temperature",
    "CDPruner": f"{_TOKENS} relevance",
    "Random": f"{_TOKENS} seed",
    "LookM": f"{_CACHE} recent merge",
    "H2O": f"{_CACHE} recent pooling kernel",
    "SnapKV": f"{_CACHE} window pooling kernel",
    "Window": f"{_CACHE} sinks positions",
    "Focus": _CACHE,
}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def tensor_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def plan_keys(plan: Plan | None) -> list[object]:
    """The key of a fitted plan, and then any that an earlier release gave to the same plan.

    Options at their defaults are left out, so that a new option orphans nothing. Each method's `revision`
    is in, and the source of a user's, so that a changed algorithm reuses nothing.
    """
    if plan is None:
        return ["None"]
    key = [[x.name, x.revision, x.changed_options(), *x.source_digests] for x in plan.methods]
    if not all(map(_is_as_first_released, plan.methods)):
        return [key]
    tokens, cache, vision = map(_first_repr, (plan.tokens, plan.cache, plan.vision))
    return [key, f"Plan(tokens={tokens}, cache={cache}, vision={vision}, auto=None)"]


def _is_as_first_released(method: Method) -> bool:
    names = _FIRST_RELEASE.get(type(method).__name__) if method.is_builtin else None
    return names is not None and method.revision == 1 and set(method.changed_options()) <= set(names.split())


def _first_repr(method: Method | None) -> str:
    if method is None:
        return "None"
    name = type(method).__name__
    return f"{name}({', '.join(f'{x}={getattr(method, x)!r}' for x in _FIRST_RELEASE[name].split())})"


def weights_digest(model: Any) -> str:
    """Of a sample of every parameter."""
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
