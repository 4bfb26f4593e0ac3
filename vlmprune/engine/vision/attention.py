"""Attention among merged tokens, where each key counts for all of its patches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.engine.vision.patches import Packing
from vlmprune.engine.vision.saliency import attention_mass

# The flash kernel takes no bias, and wants 16 bits and a head size that is a multiple of 8.
FLASH_DTYPES, HEAD_MULTIPLE = (torch.float16, torch.bfloat16), 8
WIDEST_HEAD = 128  # beyond this it runs in smaller blocks, and not on every GPU with gradients
WITHOUT_FLASH = ("cpu", "mps")  # their kernels take a bias
BIAS_TERMS = 2  # a rounded value and its remainder, which together are finer than one 16-bit bias
# A padding key repeats a real one, and this far below it weighs exactly 0. It is finite in float16.
PADDING_BIAS = -(2.0**15)


class Backend(NamedTuple):
    """Functions of queries, keys, values and a mask, called as transformers calls its own."""

    stock: Callable[..., Any]
    biased: Callable[..., Any]  # one that can take a bias
    is_fused: bool  # whether that one is SDPA


class MergedAttention:
    """For the layers between one merge and the next. States are [tiles or 1, heads, tokens, dim]."""

    def __init__(self, packing: Packing, sizes: Tensor) -> None:
        self.packing, self.sizes = packing, sizes
        self._logs = sizes.log()
        self._columns: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def attend(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Any:
        if self.packing.is_ragged and query.is_cpu:  # where a call costs little, and padding much
            outputs = [backend.biased(*part)[0] for part in self._each_tile(query, key, value)]
            return torch.cat(outputs, dim=1), None
        states, dim = [self._by_tile(x) for x in (query, key, value)], query.shape[3]
        extra = BIAS_TERMS + -(dim + BIAS_TERMS) % HEAD_MULTIPLE
        has_flash = backend.is_fused and query.device.type not in WITHOUT_FLASH
        if has_flash and query.dtype in FLASH_DTYPES and dim + extra <= WIDEST_HEAD:
            states = self._widened(states, extra, scale)
            output, weights = backend.biased(*states, None)[0][..., :dim], None
        else:
            output, weights = backend.biased(*states, self._bias(query))
        if self.packing.is_ragged:
            return self.packing.packed(output)[None], None
        return output.contiguous(), weights

    def mass(self, query: Tensor, key: Tensor, scale: float, has_class_token: bool) -> Tensor:
        """[tiles, longest]: the attention that each token receives."""
        if self.packing.is_ragged and query.is_cpu:
            tiles = self._each_tile(query, key)
            masses = [attention_mass(q, k, scale, has_class_token, bias)[0] for q, k, bias in tiles]
            return self.packing.padded(torch.cat(masses))
        is_real = self.sizes.to(query.device) > 0 if self.packing.is_ragged else None
        queries, keys = self._by_tile(query), self._by_tile(key)
        return attention_mass(queries, keys, scale, has_class_token, self._bias(query), is_real)

    def _bias(self, like: Tensor) -> Tensor:
        return self._logs.to(like.device, like.dtype)[:, None, None]

    def _each_tile(self, *states: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Its part of each of the states, and then its bias."""
        lengths = self.packing.lengths
        biases = [x[None, ..., :n] for x, n in zip(self._bias(states[0]), lengths, strict=True)]
        return zip(*(x.split(lengths, dim=2) for x in states), biases, strict=True)

    def _by_tile(self, states: Tensor) -> Tensor:
        if not self.packing.is_ragged:
            return states
        return self.packing.padded(states[0].transpose(0, 1)).transpose(1, 2)

    def _widened(self, states: list[Tensor], extra: int, scale: float) -> list[Tensor]:
        """Queries gain ones and keys the bias, so that their product adds it. Values only keep pace."""
        like = states[0]
        if (kind := (like.device, like.dtype, extra, scale)) not in self._columns:
            bias = (self._logs.to(like.device) / scale).clamp_(min=PADDING_BIAS)
            rounded = bias.to(like.dtype)
            terms = torch.stack([rounded, (bias - rounded).to(like.dtype)], dim=2)
            self._columns[kind] = like.new_ones(extra), pad(terms, (0, extra - BIAS_TERMS))[:, None]
        ones, terms = (x.expand(*like.shape[:3], extra) for x in self._columns[kind])
        return [torch.cat(pair, dim=3) for pair in zip(states, (ones, terms, ones), strict=True)]
