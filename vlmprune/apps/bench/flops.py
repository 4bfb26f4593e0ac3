"""The image encoder's multiply-adds, counted as it runs, since each family and each plan has its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vlmprune.models import family_of
from vlmprune.models.base import IMAGE

WEIGHTED = (functional.linear, functional.conv2d, functional.conv3d)


class Counter(TorchFunctionMode):
    """Of linear layers, convolutions and attention. What a method spends on choosing is none of these."""

    def __init__(self) -> None:
        super().__init__()
        self.flops, self.is_counting = 0, True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if self.is_counting and func in WEIGHTED:
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            self.flops += output.numel() * weight.shape[1:].numel()
        elif self.is_counting and func is functional.scaled_dot_product_attention:
            keys = args[1] if len(args) > 1 else kwargs["key"]
            self.flops += 2 * output.numel() * keys.shape[-2]
        return output


@contextmanager
def counting_encoder(model: Any) -> Iterator[Counter]:
    """Around one request: all that runs before its decoder. The encoder uses SDPA meanwhile."""
    family, counter = family_of(model)(model), Counter()
    config = family.tower(IMAGE).attentions[0].config if family.has_encoder else None
    backend = config and config._attn_implementation
    with family.decoder.register_forward_pre_hook(lambda *_: setattr(counter, "is_counting", False)):
        try:
            if config is not None:
                config._attn_implementation = "sdpa"
            with counter:
                yield counter
        finally:
            if config is not None:
                config._attn_implementation = backend
