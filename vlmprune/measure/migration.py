"""Moving what release 226a43a stored to the keys of today.

A key is a hash of the request, so it cannot be converted until that request is made again. An answer or a
file of features is therefore moved when it is first needed, and is found under its new key from then on.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from vlmprune.measure.keys import tensor_bytes
from vlmprune.methods import SCOPE, Method
from vlmprune.plan.plan import EncoderPlan, Plan

_TOKENS, _CACHE = "k keep positions", "budget decode schedule"
# That release hashed a plan's repr, which listed these options of each method in this order.
_OLD_OPTIONS = {
    "ink": "photo_tiles blank",
    "tiles": "photo_tiles",
    "tome": "patches",
    **dict.fromkeys(("novel", "divprune", "pyramiddrop", "feather", "evs", "grid"), _TOKENS),
    "fastv": f"{_TOKENS} r query",
    "scope": f"{_TOKENS} saliency",
    "mmtok": f"{_TOKENS} text_temperature",
    "cdpruner": f"{_TOKENS} relevance",
    "random": f"{_TOKENS} seed",
    "lookm": f"{_CACHE} recent merge",
    "h2o": f"{_CACHE} recent pooling kernel",
    "snapkv": f"{_CACHE} window pooling kernel",
    "window": f"{_CACHE} sinks positions",
    "focus": _CACHE,
}


def old_plan_key(plan: Plan | None) -> str | None:
    """None if that release could not run the plan, or gave it the key that it has today."""
    if plan is None or not all(map(_is_unchanged, plan.methods)):
        return None
    tokens, cache, vision = map(_old_repr, (plan.tokens, plan.cache, plan.vision))
    return f"Plan(tokens={tokens}, cache={cache}, vision={vision}, auto=None)"


def old_encoder_key(plan: EncoderPlan | None) -> str | None:
    """A default SCOPE stood for any token method that reads the encoder."""
    if plan is None or plan.vision is None:
        return None
    return old_plan_key(Plan(vision=plan.vision, tokens=SCOPE() if plan.records else None))


def old_features_are_whole(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> bool:
    """Those files have no checksum. Sound features hold no long run of zeros, unless tiles were skipped."""
    skips = any(x["squares"] != x["squares_encoded"] for x in metadata.get("traces", ()))
    return skips or not any(bytes(64) in tensor_bytes(x) for name, x in tensors.items() if name.isdecimal())


def _is_unchanged(method: Method) -> bool:
    if not method.is_builtin or method.revision > 1 or method.name not in _OLD_OPTIONS:
        return False
    return set(method.changed_options()) <= set(_OLD_OPTIONS[method.name].split())


def _old_repr(method: Method | None) -> str:
    if method is None:
        return "None"
    options = (f"{name}={getattr(method, name)!r}" for name in _OLD_OPTIONS[method.name].split())
    return f"{type(method).__name__}({', '.join(options)})"
