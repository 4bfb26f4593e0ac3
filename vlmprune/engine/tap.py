"""The attention function that sees each layer's queries and keys, and then calls the model's own backend."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vlmprune.errors import UnsupportedError

TAP = "vlmprune"
STEP_KEYWORD = "vlmprune_step"  # transformers hands unknown keywords down to the attention function


class _View:
    """Stands in for an object, with a few attributes of its own."""

    def __init__(self, original: Any, **own: Any) -> None:
        vars(self).update(own, original=original)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):  # copy and pickle probe an empty instance
            raise AttributeError(name)
        return getattr(self.original, name)


def register() -> None:
    for name, function in FUNCTIONS.items():
        AttentionInterface.register(name, function)


def attach(attention: nn.Module, name: str = TAP) -> None:
    """Only this module's view of the config changes; the model's still names its own backend."""
    register()
    vars(attention)["config"] = _View(attention.config, _attn_implementation=name)


def detach(attention: nn.Module) -> None:
    vars(attention)["config"] = vars(attention)["config"].original


def modelling_function(module: nn.Module, name: str) -> Callable[..., Any]:
    """A function from the file that defines the module's `forward`."""
    function: Callable[..., Any] = getattr(sys.modules[type(module).forward.__module__], name)
    return function


def backend_named(module: Any, name: str) -> Callable[..., Any]:
    if name == "eager":
        return partial(modelling_function(module, "eager_attention_forward"), module)
    # FlashAttention reads its own name back from the module's config.
    return partial(
        ALL_ATTENTION_FUNCTIONS[name],
        module if name == "sdpa" else _View(module, config=module.config.original),
    )


def _tap(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    step = kwargs.pop(STEP_KEYWORD, None)
    if step is None:
        return backend_named(module, module.config.original._attn_implementation)(
            query, key, value, attention_mask, **kwargs
        )
    kwargs.pop("position_ids", None)  # FlashAttention would read their gaps as packed sequences
    if kwargs.get("softcap") is not None:
        raise UnsupportedError("attention with soft-capped logits is not supported")

    def backend(name: str) -> Callable[..., Any]:
        return partial(backend_named(module, name), **kwargs)

    return step.attend(module, backend, query, key, value, kwargs["scaling"])


FUNCTIONS: dict[str, Callable[..., Any]] = {TAP: _tap}
