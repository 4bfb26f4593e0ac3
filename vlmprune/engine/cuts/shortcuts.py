"""Skipping dead compute: work whose result nothing would read. Each shortcut is exact.

In layer k-1, dropped tokens need no output projection or MLP. In the last layer, where only the last
token's logits are wanted, no other token needs those or its attention, nor any final layers that share keys.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vlmprune.engine.compat import wants_router_logits
from vlmprune.models.layers import LayerSpec

Change = Callable[[Tensor], Tensor]


def allows_shortcuts(decoder: Any, inputs: Mapping[str, Any]) -> bool:
    """Not if a gradient or an intermediate result may be wanted, or if skipping would not be exact."""
    outputs = (
        inputs.get(x, getattr(decoder.config, x)) for x in ("output_hidden_states", "output_attentions")
    )
    if torch.is_grad_enabled() or decoder.training or any(outputs) or wants_router_logits(decoder, inputs):
        return False
    embeds = inputs.get("inputs_embeds")
    is_one_step = embeds is not None and embeds.shape[1] == 1  # it has no other token to skip
    return is_one_step or not rounds_tokens_together(decoder)


def rounds_tokens_together(decoder: nn.Module) -> bool:
    """LLM.int8() keeps a feature in 16 bits for every token of a call if it is an outlier in any."""
    kind = getattr(sys.modules.get("bitsandbytes.nn"), "Linear8bitLt", None)
    return kind is not None and any(isinstance(x, kind) and x.state.threshold > 0 for x in decoder.modules())


@contextmanager
def narrowed(layer: nn.Module, spec: LayerSpec, narrow: Change, widen: Change) -> Iterator[None]:
    """Run what follows attention on fewer tokens. The hooks last one pass, as they would slow decoding."""
    thread = threading.get_ident()  # other requests run through the same modules

    def on_input(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return (narrow(args[0]), *args[1:]) if threading.get_ident() == thread else None

    def on_output(module: nn.Module, args: Any, output: Any) -> Any:
        if threading.get_ident() != thread:
            return None
        return (widen(output[0]), *output[1:]) if isinstance(output, tuple) else widen(output)

    with ExitStack() as hooks:
        for module in map(layer.get_submodule, spec.after_attention):
            hooks.enter_context(module.register_forward_pre_hook(on_input, prepend=True))
            hooks.enter_context(module.register_forward_hook(on_output))
        yield
