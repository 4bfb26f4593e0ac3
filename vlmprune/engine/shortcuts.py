"""Work that nothing would read, left out. Each is exact.

In layer k-1, dropped tokens need no output projection or MLP. In the last layer, where only the last
token's logits are wanted, no other token needs those or its attention.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from vlmprune.engine.step import Step


def allows_shortcuts(decoder: Any, inputs: Mapping[str, Any]) -> bool:
    """Not if a gradient or an intermediate result may be wanted."""
    outputs = ("output_hidden_states", "output_attentions")
    return not (
        torch.is_grad_enabled()
        or decoder.training
        or any(inputs.get(name, getattr(decoder.config, name)) for name in outputs)
    )


@contextmanager
def taking_shortcuts(step: Step) -> Iterator[None]:
    """Hooked for this pass only: decoding gains nothing, and would pay for the hooks in every layer."""
    call = step.call

    def narrow(cut: int, hidden: Tensor) -> Tensor:
        return step.feed(cut).narrow(hidden)

    def widen(cut: int, hidden: Tensor) -> Tensor:
        return step.feed(cut).widen(hidden, step.feed(cut - 1).slots.width)

    with ExitStack() as hooks:
        for cut in call.history.cuts[len(call.selection.kept) :] if step.chooses_early else ():
            _narrow(hooks, call.decoder.layers[cut - 1], partial(narrow, cut), partial(widen, cut))
        if step.wants_last_only:  # the residual broadcasts the one token back to the full length
            _narrow(hooks, call.decoder.layers[-1], lambda x: x[:, -1:], lambda x: x)
        yield


def _narrow(
    hooks: ExitStack, layer: Any, before: Callable[[Tensor], Tensor], after: Callable[[Tensor], Tensor]
) -> None:
    thread = threading.get_ident()  # other requests run through the same modules

    def on_input(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return (before(args[0]), *args[1:]) if threading.get_ident() == thread else None

    def on_output(module: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        return after(output) if threading.get_ident() == thread else None

    for module in (layer.self_attn.o_proj, layer.mlp):
        hooks.enter_context(module.register_forward_pre_hook(on_input, prepend=True))
        hooks.enter_context(module.register_forward_hook(on_output))
