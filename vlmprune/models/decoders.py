"""Judging by its structure whether a decoder can be pruned."""

import sys
from collections.abc import Iterator
from dis import get_instructions
from functools import cache
from inspect import Parameter, getargs, signature, unwrap
from types import CodeType
from typing import Any

from torch import nn

from vlmprune.errors import UnsupportedError
from vlmprune.models.layers import ATTENTION, FULL, RECURRENCE, RECURRENT, SLIDING

# What attention may pass to its backend that a score from queries and keys alone would miss.
BEYOND_THE_KEYS = {
    "attn_logit_softcapping": "soft-capped attention logits",
    "sinks": "learned attention sinks",
}


def check_decoder(decoder: Any) -> None:
    """Refuse a decoder that the engine cannot prune, and name the reason."""
    if cause := next(_faults(decoder), None):
        raise UnsupportedError(f"{type(decoder).__name__} cannot be pruned: {cause}")


def _faults(decoder: Any) -> Iterator[str]:
    yield from _lacking(decoder, "it", "layers", "rotary_emb")
    kinds = getattr(decoder.config, "layer_types", None) or [FULL] * len(decoder.layers)
    if len(kinds) < len(decoder.layers):
        yield f"its config has layer_types for {len(kinds)} of its {len(decoder.layers)} layers"
    if set(kinds) == {RECURRENT}:
        yield "none of its layers has attention"
    for layer, kind in zip(decoder.layers, kinds, strict=False):
        if kind not in (FULL, SLIDING, RECURRENT):
            yield f"it has {kind} layers, where only {FULL}, {SLIDING} and {RECURRENT} are supported"
        name, mixer = type(layer).__name__, RECURRENCE if kind == RECURRENT else ATTENTION
        yield from _lacking(layer, name, mixer)
        parameters = signature(layer.forward).parameters
        if not any(x.kind is Parameter.VAR_KEYWORD for x in parameters.values()):
            yield f"{name}.forward takes no **kwargs"
        if any(mixer in x.co_names and not _reads(x, getargs(x).varkw) for x in _forwards(layer)):
            yield f"{name}.forward does not pass its **kwargs on to {mixer}"
        if "position_embeddings" not in parameters:
            yield f"{name}.forward takes no position_embeddings"
        for path, module in layer.named_modules():
            if isinstance(module, nn.Conv1d) and RECURRENCE not in path:
                yield f"{name}.{path} mixes tokens outside attention"
        own = getattr(layer, mixer)
        if kind == RECURRENT:
            yield from _lacking(
                own, type(own).__name__, "layer_idx", "num_v_heads", "head_k_dim", "head_v_dim"
            )
        else:
            yield from _attention_faults(own)


def _attention_faults(attention: Any) -> Iterator[str]:
    name, used = type(attention).__name__, {x for code in _forwards(attention) for x in code.co_names}
    if not hasattr(attention, "qkv_proj"):
        shares = getattr(attention, "is_kv_shared_layer", False)
        yield from _lacking(attention, name, "q_proj", *([] if shares else ["k_proj"]))
    yield from _lacking(attention, name, "config", "layer_idx", "head_dim")
    if "ALL_ATTENTION_FUNCTIONS" not in used:
        yield f"{name}.forward does not go through transformers' AttentionInterface"
    if any(_reads(code, "attention_interface") > 1 for code in _forwards(attention)):
        yield f"{name}.forward attends more than once"
    if any("mask" in x for x in used):
        yield f"{name}.forward builds a mask of its own"
    if not hasattr(sys.modules[type(attention).forward.__module__], "apply_rotary_pos_emb"):
        yield f"the module that defines {name}.forward has no apply_rotary_pos_emb"
    for attribute, what in BEYOND_THE_KEYS.items():
        if attribute in used and getattr(attention, attribute, None) is not None:
            yield f"{name} has {what}"


def _lacking(module: Any, name: str, *attributes: str) -> Iterator[str]:
    return (f"{name} has no {x}" for x in attributes if not hasattr(module, x))


def _forwards(module: nn.Module) -> list[CodeType]:
    return [unwrap(vars(cls)["forward"]).__code__ for cls in type(module).__mro__ if "forward" in vars(cls)]


@cache  # every layer of a model has the same code
def _reads(code: CodeType, variable: str | None) -> int:
    """How often the code reads the variable. Newer Pythons join two loads, or a store and a load."""
    count = 0
    for step in get_instructions(code):
        if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            count += names[step.opname.startswith("STORE") :].count(variable)
    return count
