"""Keeping padding out of a recurrent layer's state.

Stock only zeroes padded tokens. That is exact before a row's first token; after it, each of them still ages
the state and shifts the convolution. So where padding follows a token, rows run without theirs.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlmprune.engine.compat import RECURRENT_CACHE_KEYWORD
from vlmprune.engine.kv.keyless import RecurrentLayer, stock_cache


def without_padding(
    module: nn.Module, layer: RecurrentLayer, present: Tensor
) -> AbstractContextManager[None]:
    """For one call of `module`, whose input is `present`, [batch, tokens] on the CPU."""
    return replacing_call(module, partial(_by_length, module, layer, present))


@contextmanager
def replacing_call(module: nn.Module, run: Callable[[Tensor, dict[str, Any]], Tensor]) -> Iterator[None]:
    """Within this, a call of the recurrent `module` gives what `run` makes of its arguments."""
    thread, outputs = threading.get_ident(), list[Tensor]()  # other requests run through the same module

    def on_input(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != thread:
            return None
        hidden = kwargs.pop("hidden_states") if not args else args[0]
        kwargs = {**kwargs, "attention_mask": None}
        outputs.append(run(hidden, kwargs))
        # A hook cannot skip the call, so it gets one token and no cache.
        return (hidden[:1, :1],), {**kwargs, RECURRENT_CACHE_KEYWORD: None}

    def on_output(module: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        return outputs.pop().to(output.device) if threading.get_ident() == thread else None

    with (
        module.register_forward_pre_hook(on_input, with_kwargs=True),
        module.register_forward_hook(on_output),
    ):
        yield


def _by_length(
    module: nn.Module, layer: RecurrentLayer, present: Tensor, hidden: Tensor, kwargs: dict[str, Any]
) -> Tensor:
    """Rows with equally many tokens run together."""
    output, counts = torch.zeros_like(hidden), present.sum(dim=1)
    for count in sorted(set(counts.tolist()) - {0}):
        rows = (counts == count).nonzero()[:, 0]
        places = (
            rows[:, None].to(hidden.device),
            present[rows].nonzero()[:, 1].view(-1, count).to(hidden.device),
        )
        part = layer.as_stock(lambda x: x.index_select(0, rows.to(x.device)))  # noqa: B023
        cache = stock_cache({layer.spec.index: part})
        output[places] = module.forward(hidden[places], **{**kwargs, RECURRENT_CACHE_KEYWORD: cache}).to(
            output
        )
        layer.write_rows(rows, part, len(hidden))
    return output
