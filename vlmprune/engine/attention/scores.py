"""The attention mass that keys receive, computed from a layer's own queries and keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product as every_pair

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.attention.blocks import (
    MASKED,
    cpu_limits,
    product,
    query_blocks,
    widens,
)
from vlmprune.engine.attention.sdpa import attend_at_any_length


class QueryWeights:
    """How much each query counts, [batch, new] on the CPU; at least one must. Layers can share one."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.first, last = values.any(dim=0).nonzero()[[0, -1], 0].tolist()
        self.end = last + 1
        self._blocks: dict[object, Tensor] = {}

    def block(self, start: int, stop: int, group: int, device: torch.device) -> Tensor:
        """[batch, 1, 1, group * queries], which averages over each group of heads."""
        if (key := (start, stop, group, device)) not in self._blocks:
            shares = (self.values[:, None, None, start:stop].float() / group).repeat(1, 1, 1, group)
            self._blocks[key] = upload(shares, device)
        return self._blocks[key]

    def future(self, size: int, device: torch.device) -> Tensor:
        """[size, size]: the later queries' keys, which a block's queries do not see."""
        if (size, device) not in self._blocks:
            self._blocks[size, device] = torch.ones(size, size, dtype=torch.bool, device=device).triu_(1)
        return self._blocks[size, device]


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
        by_head = output.unflatten(2, (values.shape[1], -1))

        def weigh(block: Tensor, own: slice, start: int, stop: int) -> None:
            weighed = block @ values[:, own, : block.shape[3]]
            by_head[:, start:stop, own] = weighed.unflatten(2, (-1, stop - start)).permute(0, 3, 1, 2, 4)

        self._known = weights, self._mass(QueryWeights(weights), weigh)
        return output

    def mass(self, weights: Tensor | QueryWeights) -> Tensor:
        """[batch, kv_heads, slots] in float32: summed over queries, averaged over each group."""
        weights = weights if isinstance(weights, QueryWeights) else QueryWeights(weights)
        if self._known is not None and (self._known[0] == weights.values).all():
            return self._known[1]
        return self._mass(weights)

    def mass_by_position(self, weights: Tensor, length: int) -> Tensor:
        """[kv_heads, length] on the CPU, for one row that has dropped nothing. `weights` is by query."""
        mass, positions = self.mass(weights[None])[0].cpu(), self.index[0, 0].to("cpu", torch.long)
        wanted = (positions >= 0) & (positions < length)
        return mass.new_zeros(len(mass), length).index_copy_(1, positions[wanted], mass[:, wanted])

    def probabilities(self, at: Tensor) -> Tensor:
        """For one row: [heads, queries, new], the attention of the new tokens `at` these places."""
        (_, heads, new, dim), slots = self.queries.shape, self.keys.shape[2]
        queries = self.queries.detach()[:, :, at].reshape(
            1, self.keys.shape[1], heads // self.keys.shape[1] * len(at), dim
        )
        logits = product(queries, self.keys.detach().mT).mul_(self.scale).view(heads, len(at), slots)
        index = self.index.to(logits.device)
        if self.range is None:
            hidden = (torch.arange(slots, device=at.device) > at[:, None] + (slots - new)) | (index[0, 0] < 0)
        else:
            limits = AttentionRange(*(x.to(at.device)[:, at] for x in (self.range.oldest, self.range.newest)))
            hidden = ~limits.visible(index)[0].repeat_interleave(heads // index.shape[1], dim=0)
        return logits.masked_fill_(hidden, MASKED).softmax(dim=2)[:, :, slots - new :]

    def mass_without_rope(
        self, weights: Tensor, places: Tensor, unrotated: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """For one row: the attention over the new tokens at `places` alone, with RoPE undone."""
        keys = unrotated(self.keys[0, :, -self.queries.shape[2] :], places)
        queries = unrotated(self.queries[0], upload(weights.nonzero()[:, 0], keys.device))
        logits = product(queries.reshape(len(keys), -1, queries.shape[2]), keys.mT) * self.scale
        return logits.softmax(dim=-1).sum(dim=(0, 1)) / len(queries)

    def _mass(
        self, weights: QueryWeights, use: Callable[[Tensor, slice, int, int], None] | None = None
    ) -> Tensor:
        (batch, heads, new, _), (_, kv_heads, slots, _) = self.queries.shape, self.keys.shape
        group, is_cpu, first = heads // kv_heads, self.keys.is_cpu, weights.first
        queries, keys = self.queries.detach()[:, :, first : weights.end], self.keys.detach().mT
        if not widens(keys) or queries.dtype != keys.dtype:
            queries, keys = queries.float() * self.scale, keys.float()
        queries = queries.unflatten(1, (kv_heads, group))
        # On a CPU, a few heads with many queries make a quicker product than all heads with a few.
        most_logits, most_queries = cpu_limits(slots)
        wanted = batch * group * slots * min(most_queries, weights.end - first)
        at_once = min(kv_heads, max(1, most_logits // wanted)) if is_cpu else kv_heads
        # Under a range, a query may see any key.
        before = slots - new if self.range is None else slots
        blocks = list(query_blocks(first, weights.end, before, batch, group * at_once, is_cpu))
        most = max(stop - start for start, stop in blocks)
        # Every block works in this: on a CPU, fresh memory costs about as much as the arithmetic.
        scratch = keys.new_empty(batch * group * at_once * most * slots) if is_cpu else None
        future = weights.future(most, keys.device) if most > 1 else None
        padding = self.index[:, :1, None, None].to(keys.device) < 0 if self.has_padding else None
        total = keys.new_zeros(batch, kv_heads, slots, dtype=torch.float32)
        for own, (start, stop) in every_pair(
            [slice(i, i + at_once) for i in range(0, kv_heads, at_once)], blocks
        ):
            reach = min(slots, before + stop)
            rows = queries[:, own, :, start - first : stop - first].flatten(2, 3)
            block = self._logits(rows, keys[:, own, :, :reach], scratch)
            self._hide(block.unflatten(2, (group, -1)), own, slice(start, stop), future, padding)
            torch.softmax(block, dim=-1, out=block)
            total[:, own, :reach].add_(
                product(weights.block(start, stop, group, keys.device), block)[:, :, 0]
            )
            if use is not None:
                use(block, own, start, stop)
        return total

    def _hide(
        self, logits: Tensor, heads: slice, queries: slice, future: Tensor | None, padding: Tensor | None
    ) -> None:
        """What these queries do not see, in [batch, kv_heads, group, queries, keys]."""
        count, reach = logits.shape[3:]
        if self.range is not None:
            index = (self.index if self.index.shape[1] == 1 else self.index[:, heads]).to(logits.device)
            logits.masked_fill_(~self.range.visible(index, queries)[:, :, None], MASKED)
            return
        if future is not None:
            logits[..., -count:].masked_fill_(future[:count, :count], MASKED)
        if padding is not None:
            logits.masked_fill_(padding[..., :reach], MASKED)

    def _logits(self, queries: Tensor, keys: Tensor, scratch: Tensor | None) -> Tensor:
        """Queries in float32 come scaled. In 16 bits that would round them, so the logits are."""
        if scratch is not None:
            shape = *queries.shape[:3], keys.shape[3]
            return torch.matmul(queries, keys, out=scratch[: math.prod(shape)].view(shape))
        logits = product(queries, keys)
        return logits if queries.dtype == torch.float32 else logits.mul_(self.scale)


def grouped(query: Tensor, keys: Tensor) -> Tensor:
    """The queries of all the heads that share a key head, as one run, so that no key is repeated."""
    return query.reshape(len(query), keys.shape[1], -1, query.shape[3])


def step_probabilities(logits: Tensor, masked: Tensor | None) -> Tensor:
    """`masked` is [batch, kv_heads or 1, slots]."""
    return (logits if masked is None else logits.masked_fill_(masked[:, :, None], MASKED)).softmax(dim=-1)


def attend_grouped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """SDPA on `grouped` queries. It returns [batch, new, heads, dim], as an attention backend does."""
    output = attend_at_any_length(grouped(query, key), key, value, mask, scale)
    if query.shape[2] == 1:
        return output.reshape(len(query), 1, -1, value.shape[3])
    return output.reshape(*query.shape[:3], -1).transpose(1, 2).contiguous()


def attend_with_probabilities(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """One token's attention output, and its probabilities as [batch, kv_heads, group, slots].

    The `mask` is additive. `bmm` is used because `@` on four axes dispatches several more operations.
    """
    rows, heads, slots, dim = key.shape
    logits = torch.bmm(query.reshape(rows * heads, -1, dim), key.flatten(0, 1).mT).view(
        rows, heads, -1, slots
    )
    probabilities = (logits.mul_(scale) if mask is None else torch.add(mask, logits, alpha=scale)).softmax(
        dim=3
    )
    output = torch.bmm(probabilities.flatten(0, 1), value.flatten(0, 1))
    return output.view(rows, 1, -1, value.shape[3]), probabilities


def is_plain_float(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
