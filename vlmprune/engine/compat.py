"""The conventions of transformers that the engine leans on, and what differs between its releases."""

import sys
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from typing import Any

import torch
from transformers.models.llama.modeling_llama import LlamaModel
from transformers.utils.import_utils import is_torchdynamo_exporting

# Renamed from past_key_values in 5.24; callers may still use either.
CACHE_KEYWORD = "cache" if "cache" in signature(LlamaModel.forward).parameters else "past_key_values"
RECURRENT_CACHE_KEYWORD = "cache" if CACHE_KEYWORD == "cache" else "cache_params"
PASS_KEYWORD = "vlmprune_pass"  # transformers hands unknown keywords down to the attention function


def given_cache(inputs: Mapping[str, Any]) -> Any:
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache


def naming_the_cache(forward: Signature) -> Signature:
    """`generate` refuses a cache that `forward` does not name, and older model code names it the old way."""
    if CACHE_KEYWORD in forward.parameters:
        return forward
    parameters = [
        *forward.parameters.values(),
        Parameter(CACHE_KEYWORD, Parameter.KEYWORD_ONLY, default=None),
    ]
    return forward.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))


def wants_router_logits(decoder: Any, inputs: Mapping[str, Any]) -> bool:
    return bool(inputs.get("output_router_logits", vars(decoder.config).get("output_router_logits")))


def is_capturing_graph() -> bool:
    return bool(is_torchdynamo_exporting() or torch.jit.is_tracing())


def modelling_function(module: Any, name: str) -> Callable[..., Any]:
    """A function from the file that defines the module's `forward`."""
    function: Callable[..., Any] = getattr(sys.modules[type(module).forward.__module__], name)
    return function


def tokens_to_crop(argument: int, seen: int) -> int:
    """`Cache.crop` takes minus the tokens to remove, and up to 5.17 also the length to keep."""
    return min(seen, -argument) if argument <= 0 else max(0, seen - argument)
