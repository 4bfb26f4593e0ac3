"""Compiling the decode step into one graph, under `generate`'s `compile_config`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from vlmprune.engine.attention.formats import MaskFormat, mask_format
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.passes import Stock
from vlmprune.errors import UnsupportedError
from vlmprune.models.layers import PER_TOKEN_INPUTS


def compiled_step(config: Any, state: BatchState, backend: str) -> Callable[..., Tensor]:
    """`config` is transformers' `CompileConfig`."""
    plan, slides = state.plan, any(layer.slides for layer in state.layers)
    obstacles = {
        "original positions": plan.renumbers,
        "a cache that is not packed": plan.quantiser is not None,
        'a cache method with decode="bounded", as this model has a sliding window': slides
        and not plan.evicts_while_decoding,
        "every cut before the layers whose keys are shared": state.cut_after_source() is not None,
        "SDPA or eager attention": mask_format(backend) is MaskFormat.PADDING_ONLY,
    }
    if needed := next((name for name, lacks in obstacles.items() if lacks), None):
        raise UnsupportedError(f"compile_config needs steps of one fixed shape, and so {needed}")
    return torch.compile(_whole_step, **{name: getattr(config, name) for name in config.to_dict()})


def run_compiled(
    compiled: Callable[..., Tensor],
    step: Callable[..., Tensor],
    decoder: Any,
    stock: Stock,
    inputs: Mapping[str, Any],
) -> Any:
    positions = inputs["position_ids"].clone(memory_format=torch.contiguous_format)
    own = {"position_ids": positions, "inputs_embeds": inputs["inputs_embeds"]}
    own |= {x: inputs[x] for x in PER_TOKEN_INPUTS.values() if inputs.get(x) is not None}
    if getattr(decoder.rotary_emb, "rope_type", None) in ("dynamic", "longrope"):
        angles = _GivenAngles(*decoder.rotary_emb(own["inputs_embeds"], positions))
        stock = partial(type(decoder).forward, _with_rotary(decoder, angles))
    hidden = compiled(step, stock, own)
    return BaseModelOutputWithPast(last_hidden_state=hidden.clone())  # a CUDA graph reuses its output


def _whole_step(step: Callable[..., Tensor], stock: Stock, inputs: dict[str, Any]) -> Tensor:
    return step(stock, inputs)


class _GivenAngles(nn.Module):
    """A rotary embedding that rescales itself reads positions on the host, so it runs before the graph."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        self.angles = cos, sin

    def forward(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.angles


def _with_rotary(decoder: nn.Module, rotary: nn.Module) -> nn.Module:
    """A stand-in, as other threads may be using the decoder itself."""
    twin = object.__new__(type(decoder))
    vars(twin).update(vars(decoder), _modules={**decoder._modules, "rotary_emb": rotary})
    return twin
