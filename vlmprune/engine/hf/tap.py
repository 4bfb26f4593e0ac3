"""The attention function that sees each layer's queries and keys, and then calls the model's own backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vlmprune.engine.compat import PASS_KEYWORD, modelling_function
from vlmprune.errors import UnsupportedError

TAP = "vlmprune"


class _View:
    """Stands in for an object, with a few attributes of its own."""

    def __init__(self, original: Any, **own: Any) -> None:
        vars(self).update(own, original=original)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):  # copy and pickle probe an empty instance
            raise AttributeError(name)
        return getattr(self.original, name)


def attach(attention: nn.Module, name: str = TAP) -> None:
    """Only this module's view of the config changes; the model's still names its own backend."""
    detach(attention)  # a copy of a tapped module comes tapped
    vars(attention)["config"] = _View(attention.config, _attn_implementation=name)


def detach(attention: nn.Module) -> None:
    if isinstance(attention.config, _View):
        vars(attention)["config"] = attention.config.original


def backend_named(module: Any, name: str) -> Callable[..., Any]:
    if name == "eager":
        return partial(modelling_function(module, "eager_attention_forward"), module)
    # FlashAttention reads its own name back from the module's config.
    shown = module if name == "sdpa" else _View(module, config=module.config.original)
    return partial(ALL_ATTENTION_FUNCTIONS[name], shown)


def _tap(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    if (running := kwargs.pop(PASS_KEYWORD, None)) is None:
        stock = backend_named(module, module.config.original._attn_implementation)
        return stock(query, key, value, attention_mask, **kwargs)
    kwargs.pop("position_ids", None)  # FlashAttention would read their gaps as packed sequences
    if kwargs.get("softcap") is not None:
        raise UnsupportedError("attention with soft-capped logits is not supported")
    scale = query.shape[3] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
    return running.attend(module, partial(_bound, module, kwargs), query, key, value, scale)


def _bound(module: Any, kwargs: dict[str, Any], name: str) -> Callable[..., Any]:
    return partial(backend_named(module, name), **kwargs)


AttentionInterface.register(TAP, _tap)
