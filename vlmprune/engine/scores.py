"""The attention mass that keys receive, computed from a layer's own queries and keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Queries are scored a block at a time: small enough for the CPU's cache, large enough to fill a GPU.
BLOCK_LOGITS = {"cpu": 2**21}
DEFAULT_BLOCK_LOGITS = 2**25
LEAST_QUERIES, MOST_QUERIES = 16, 128
MASKED = torch.finfo(torch.float32).min  # finite, as a padding query may see no key at all


@dataclass(eq=False)
class AttentionRange:
    """The keys that each query may see, where a sliding window or a bidirectional image is in play.

    Tensors are [batch, queries], and count the tokens that reached the layer, as `Slots.index` does.
    """

    oldest: Tensor
    newest: Tensor

    def visible(self, index: Tensor, queries: slice = slice(None)) -> Tensor:
        """[batch, heads, queries, slots], from each slot's index, [batch, heads, slots]."""
        oldest, newest = (x[:, None, queries, None].to(index.device) for x in (self.oldest, self.newest))
        return (index[:, :, None] >= oldest) & (index[:, :, None] <= newest)


@dataclass
class Attention:
    queries: Tensor  # [batch, heads, new, dim]; these tokens are the last `new` keys
    keys: Tensor  # [batch, kv_heads, slots, dim]
    index: Tensor  # [batch, kv_heads or 1, slots], as `Slots.index`
    has_padding: bool
    scale: float
    range: AttentionRange | None = None  # None for plain causal attention
    _known: tuple[Tensor, Tensor] | None = None

    def row(self, i: int) -> "Attention":
        own = slice(i, i + 1)
        limits = self.range and AttentionRange(self.range.oldest[own], self.range.newest[own])
        return Attention(
            self.queries[own], self.keys[own], self.index[own], self.has_padding, self.scale, limits
        )

    def attend(self, values: Tensor, weights: Tensor) -> Tensor:
        """The layer's output, [batch, new, heads, dim], made on the way to `mass(weights)`."""
        batch, heads, new, _ = self.queries.shape
        output = values.new_zeros(batch, new, heads, values.shape[3])

        def weigh(block: Tensor, start: int, stop: int) -> None:
            weighed = block @ values[:, :, : block.shape[3]]
            output[:, start:stop] = weighed.view(batch, heads, stop - start, -1).transpose(1, 2)

        self._known = weights, self._mass(weights, weigh)
        return output

    def mass(self, weights: Tensor) -> Tensor:
        """[batch, kv_heads, slots] in float32: summed over queries, averaged over each group.

        `weights` is [batch, new] on the CPU: how much each query counts. At least one must.
        """
        if self._known is not None and (self._known[0] == weights).all():
            return self._known[1]
        return self._mass(weights)

    def mass_without_rope(self, weights: Tensor, places: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """For one row: the attention over the new tokens at `places` alone, with RoPE undone."""
        new, cos, sin = self.queries.shape[2], cos.float(), sin.float()

        def unrotated(states: Tensor, at: Tensor) -> Tensor:
            own, (c, s) = states.detach()[:, at].float(), (x.to(states.device)[at] for x in (cos, sin))
            first, second = own.chunk(2, dim=-1)
            return (own * c + torch.cat([second, -first], dim=-1) * s) / (c * c + s * s)

        keys = unrotated(self.keys[0, :, -new:], places)
        queries = unrotated(self.queries[0], weights.nonzero()[:, 0])
        logits = _product(queries.reshape(len(keys), -1, queries.shape[2]), keys.mT) * self.scale
        return logits.softmax(dim=-1).sum(dim=(0, 1)) / len(queries)

    def _mass(self, weights: Tensor, use: Callable[[Tensor, int, int], None] | None = None) -> Tensor:
        device = self.keys.device
        batch, heads, _, _ = self.queries.shape
        keys = self.keys.detach().float().mT
        first, last = weights.any(dim=0).nonzero()[[0, -1], 0].tolist()
        group = heads // keys.shape[1]
        shares = (weights.float() / group).to(device)
        size = BLOCK_LOGITS.get(device.type, DEFAULT_BLOCK_LOGITS) // (batch * heads * keys.shape[3])
        size = min(max(size, LEAST_QUERIES), MOST_QUERIES)
        total = keys.new_zeros(batch, keys.shape[1], keys.shape[3])
        # Every block works in this: on a CPU, fresh memory costs about as much as the arithmetic.
        scratch = keys.new_empty(batch * heads * min(size, last + 1 - first) * keys.shape[3])
        for start in range(first, last + 1, size):
            stop = min(start + size, last + 1)
            block = self._logits(keys, start, stop, scratch)
            torch.softmax(block, dim=-1, out=block)
            block_weights = shares[:, None, None, start:stop].repeat(1, 1, 1, group)
            total[..., : block.shape[3]] += _product(block_weights, block)[:, :, 0]
            if use is not None:
                use(block, start, stop)
        return total

    def _logits(self, keys: Tensor, start: int, stop: int, scratch: Tensor) -> Tensor:
        """[batch, kv_heads, group * queries, keys up to the last of these queries]"""
        batch, _, new, dim = self.queries.shape
        count, reach = stop - start, keys.shape[3] - new + stop
        queries = self.queries[:, :, start:stop].detach()
        grouped = (queries.float() * self.scale).reshape(batch, keys.shape[1], -1, dim)
        shape = *grouped.shape[:3], keys.shape[3] if self.range is not None else reach
        logits = torch.matmul(grouped, keys[..., : shape[3]], out=scratch[: math.prod(shape)].view(shape))
        if self.range is not None:
            visible = self.range.visible(self.index.to(keys.device), slice(start, stop))[:, :, None]
            logits.unflatten(2, (-1, count)).masked_fill_(~visible, MASKED)
            return logits
        if count > 1:
            future = torch.ones(count, count, dtype=torch.bool, device=keys.device).triu_(1)
            logits.unflatten(2, (-1, count))[..., -count:].masked_fill_(future, MASKED)
        if self.has_padding:
            logits.masked_fill_(self.index[:, :1, None, :reach].to(keys.device) < 0, MASKED)
        return logits


def encoder_attention_mass(queries: Tensor, keys: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """[batch, keys] in an encoder, where every query sees every key: summed over queries, mean over heads."""
    keys = keys.detach().float().mT
    total = keys.new_zeros(len(keys), keys.shape[3])
    logits = BLOCK_LOGITS.get(keys.device.type, DEFAULT_BLOCK_LOGITS) // keys[:, :, 0].numel()
    for block in queries.detach().split(max(LEAST_QUERIES, logits), dim=2):
        scores = _product(block.float() * scale, keys)
        total += (scores if bias is None else scores + bias).softmax(dim=-1).sum(dim=(1, 2))
    return total / keys.shape[1]


def step_logits(query: Tensor, keys: Tensor, scale: float) -> Tensor:
    """[batch, kv_heads, group, slots] for a single query."""
    grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[3])
    return _product(grouped.float(), keys.float().mT).mul_(scale)


def step_probabilities(logits: Tensor, masked: Tensor | None) -> Tensor:
    """`masked` is [batch, kv_heads or 1, slots]."""
    return (logits if masked is None else logits.masked_fill_(masked[:, :, None], MASKED)).softmax(dim=-1)


def attend_once(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """SDPA for a single query. The heads of a group go in as its queries, so no key is repeated."""
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    output = scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return output.reshape(len(query), 1, -1, value.shape[3])


def is_plain_float(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Autocast would put it back in 16 bits, where it can overflow."""
    kind = left.device.type
    if not torch.is_autocast_enabled(kind):
        return left @ right
    with torch.autocast(kind, enabled=False):
        return left @ right
