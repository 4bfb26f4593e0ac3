"""KIVI, done slowly: one head, one block and one range at a time. It shares no code with the package."""

import math

import torch

from support.cache_oracle import CacheOracle


def rounded(numbers, bits):
    """One range's numbers, and its step."""
    low, step = numbers.min().half().float(), ((numbers.max() - numbers.min()) / (2**bits - 1)).half().float()
    levels = low + step * torch.arange(2**bits)
    return levels[(numbers[:, None] - levels).abs().argmin(dim=1)], step


def rounded_block(keys, values, bits):
    """From two of [32, width]: the keys and the values, each with the step of its every number."""
    size = values.shape[1] if values.shape[1] % 32 else 32

    def by_range(ranges):
        numbers, steps = zip(*(rounded(x, bits) for x in ranges), strict=True)
        return torch.stack(numbers), torch.stack(steps)[:, None].expand_as(ranges)

    return [x.T for x in by_range(keys.T)], [
        x.reshape(values.shape) for x in by_range(values.reshape(-1, size))
    ]


def highest_logits(blocks, queries):
    """By block of keys. Outside a quarter of the channels, a key counts as its block's mid-range."""
    sway = sum((x.amax(dim=0) - x.amin(dim=0)) ** 2 for x in blocks) * (queries**2).sum(dim=0)
    is_read = sway >= sway.sort().values[-(len(sway) // 4)]
    seen = [torch.where(is_read, x, (x.amax(dim=0) + x.amin(dim=0)) / 2) for x in blocks]
    return [(x @ queries.T).amax(dim=0) for x in seen]


class PackingOracle(CacheOracle):
    """A number may round either way. So it checks each block of the `cache`, and goes on with that."""

    def __init__(self, variant, cache, row=0, bits=4, read=1.0, **settings):
        super().__init__(variant, "kivi", 10**6, **settings)
        self.cache, self.row, self.bits, self.read = cache, row, bits, read

    def _evict(self, number, entries, weights, kinds):
        if (window := self.windows[number]) is not None:
            entries[:] = [x for x in entries if x.position > self.seen + len(kinds) - window]
            return
        layer, head = self.cache.layers[number], [x is entries for x in self.entries[number]].index(True)
        slots = layer.positions[self.row, head].tolist()
        waiting = [x for x in entries if x.kind == "image" and x.block is None and kinds[0] != "answer"]
        for start in range(0, len(waiting) - 31, 32):
            block = waiting[start : start + 32]
            keys, values = (torch.stack([getattr(x, name) for x in block]) for name in ("key", "value"))
            places = [slots.index(x.position) for x in block]
            stored = [x[self.row, head, places] for x in (layer.keys, layer.values)]
            for found, (expected, steps) in zip(stored, rounded_block(keys, values, self.bits), strict=True):
                errors = (found - expected).abs()
                assert (errors <= 1.01 * steps + 0.01).all() and (errors > 0.01).float().mean() < 0.05
            for entry, key, value in zip(block, *stored, strict=True):
                entry.key, entry.value, entry.block = key, value, block[0].position

    def _unread(self, entries, queries, kinds):
        blocks = sorted({x.block for x in entries} - {None})
        if kinds != ["answer"] or not blocks:
            return set()
        keys = [torch.stack([x.key for x in entries if x.block == block]) for block in blocks]
        bounds = torch.stack(highest_logits(keys, queries))
        worth = (bounds - bounds.amax(dim=0)).amax(dim=1).tolist()
        ranked = sorted(range(len(blocks)), key=lambda i: -worth[i])
        return {blocks[i] for i in ranked[math.ceil(round(self.read * len(blocks), 6)) :]}
