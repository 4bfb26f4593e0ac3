"""A cache layer that stores its image entries in quantised blocks."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.attention.scores import attend_grouped, grouped
from vlmprune.engine.attention.step import Backend
from vlmprune.engine.kv.group import Decoding, LayerGroup
from vlmprune.engine.kv.growing import GrowingGroup, GrowingLayer
from vlmprune.engine.kv.slots import Counts, Memo, Slots, once
from vlmprune.engine.stopwatch import selecting
from vlmprune.errors import UnsupportedError
from vlmprune.methods.cache.quantising import BLOCK, Blocks, Quantiser
from vlmprune.spans import Kind


class Layout(NamedTuple):
    """Where a layer's entries go. Tensors are [batch, n], and what a row has too few of is padding."""

    to_pack: Tensor  # of the whole entries, those that become new blocks
    blocks: Tensor  # of the old blocks and then the new, those that stay
    whole: Tensor  # of the whole entries, those that stay so
    slots: Slots


def _firsts(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The places of each row's `chosen`, in order and then padded, and which of them are real."""
    places = (~chosen).byte().argsort(dim=1, stable=True)[:, : int(chosen.sum(dim=1).max())]
    return places, chosen.gather(1, places)


def _layout(slots: Slots, start: int, packs: bool, tokens_seen: Counts | None) -> Layout | None:
    """`start` is the first whole slot. A row's blocks hold its own entries only, so batching changes none."""
    index, kinds = torch.stack([slots.index[:, 0], slots.kinds[:, 0]]).cpu()
    is_real = index >= 0
    if tokens_seen is not None:
        is_real &= index < torch.tensor(tokens_seen)[:, None]
    is_image = is_real[:, start:] & (kinds[:, start:] == Kind.IMAGE) & packs
    fills_block = is_image & (is_image.cumsum(dim=1) <= is_image.sum(dim=1, keepdim=True) // BLOCK * BLOCK)
    to_pack, is_new = _firsts(fills_block)
    whole, is_whole = _firsts(is_real[:, start:] & ~fills_block)
    places = torch.cat([torch.arange(start).expand(len(index), -1), start + to_pack], dim=1)
    is_packed = torch.cat([is_real[:, :start], is_new], dim=1)
    blocks, _ = _firsts(is_packed[:, ::BLOCK])
    entries = _entries_of(blocks)
    places = torch.cat([places.gather(1, entries), start + whole], dim=1)
    is_real = torch.cat([is_packed.gather(1, entries), is_whole], dim=1)
    counts = tuple(is_real.sum(dim=1).tolist())
    if not to_pack.numel() and counts == slots.counts and places.shape[1] == slots.width:
        return None
    moved = index.gather(1, places).masked_fill_(~is_real, -1), kinds.gather(1, places).to(slots.kinds.dtype)
    to_pack, blocks, whole, index, kinds = (
        upload(x, slots.index.device) for x in (to_pack, blocks, whole, *moved)
    )
    return Layout(to_pack, blocks, whole, Slots(index[:, None], kinds[:, None], counts))


def _entries_of(blocks: Tensor) -> Tensor:
    return (blocks[..., None] * BLOCK + torch.arange(BLOCK, device=blocks.device)).flatten(-2)


def _taken(tensors: Blocks, places: Tensor) -> list[Tensor]:
    """Along axis 2 of [batch, heads, n, ...], by `places` of [batch, heads or 1, m]."""
    rows, heads, count, *_ = tensors[0].shape
    firsts = torch.arange(rows * heads, device=tensors[0].device).view(rows, heads, 1)
    flat = places.to(firsts.device).add(firsts, alpha=count).flatten()
    return [
        x.flatten(0, 2).index_select(0, flat).unflatten(0, (rows, heads, places.shape[2])) for x in tensors
    ]


class QuantisedLayer(GrowingLayer):
    """Its slots are those of `blocks` and then those of `buffers`, which hold the whole entries."""

    blocks: Blocks = ()

    @classmethod
    def group(cls, layers: Sequence[Any], decoding: Decoding) -> LayerGroup:
        return QuantisedGroup(layers, decoding)

    @property
    def method(self) -> Quantiser:
        assert self.state.plan.quantiser is not None
        return self.state.plan.quantiser

    @property
    def packed_width(self) -> int:
        return self.blocks[0].shape[2] * BLOCK if self.blocks else 0

    @property
    def reads_some(self) -> bool:
        """Whether a decoding step leaves blocks unread."""
        return self.packed_width > 0 and self.method.read != 1

    def tensors(self) -> list[Tensor]:
        return [*self.buffers, *self.blocks]

    def _states(self, number: int) -> Tensor:
        return self.unpacked(super()._states(0), super()._states(1))[number]

    def _assign(self, number: int, tensor: Tensor | None) -> None:
        if self.packed_width:
            raise UnsupportedError(
                f"{self.method.name} has packed this cache, so it cannot be moved or replaced"
            )
        super()._assign(number, tensor)

    def unpacked(self, keys: Tensor, values: Tensor, blocks: Blocks = ()) -> tuple[Tensor, Tensor]:
        """These whole entries, behind those of the `blocks`, which by default are all."""
        if not self.packed_width:
            return keys, values
        own = self.method.unpack(blocks or self.blocks, keys)
        return torch.cat([own[0], keys], dim=2), torch.cat([own[1], values], dim=2)

    def append(self, keys: Tensor, values: Tensor, new: Slots, memo: Memo) -> tuple[Tensor, Tensor]:
        return self.unpacked(*super().append(keys, values, new, memo))

    def attend_fused(
        self, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float
    ) -> Tensor | None:
        """One query's attention with nothing unpacked, if the method has a kernel for it."""
        if not self.packed_width:
            return None
        output = self.method.attend_fused(self.blocks, grouped(query, keys), keys, values, visible, scale)
        return None if output is None else output.reshape(len(query), 1, -1, values.shape[3])

    def attend_to_some(
        self, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float
    ) -> Tensor:
        """One query's attention to whole entries and the likeliest blocks. `visible` is [batch, slots]."""
        if (output := self.attend_fused(query, keys, values, visible, scale)) is not None:
            return output
        start, share, present = self.packed_width, float(self.method.read), None
        if visible is not None:
            visible = visible.to(query.device)
            present = visible[:, :start].unflatten(1, (-1, BLOCK)).any(dim=2)
        logits = self.method.highest_logits(self.blocks, grouped(query, keys), present)
        if present is not None:
            logits.masked_fill_(~present[:, None, None], torch.finfo(logits.dtype).min)
        # Query heads that share keys have logits on scales of their own, so each counts from its best.
        worth = (logits - logits.amax(dim=3, keepdim=True)).amax(dim=2)
        chosen = worth.argsort(dim=2, descending=True, stable=True)[
            ..., : math.ceil(share * start / BLOCK - 1e-4)
        ]
        mask = None
        if visible is not None and present is not None:  # each row reads its share of its own blocks
            wanted = present.sum(dim=1)[:, None, None] * share - 1e-4
            is_read = (torch.arange(chosen.shape[2], device=query.device) < wanted).repeat_interleave(
                BLOCK, dim=2
            )
            by_head = visible[:, None].expand(-1, chosen.shape[1], -1)
            mask = torch.cat([by_head.gather(2, _entries_of(chosen)) & is_read, by_head[..., start:]], dim=2)
            mask = mask[:, :, None]
        return attend_grouped(query, *self.unpacked(keys, values, _taken(self.blocks, chosen)), mask, scale)

    def attend_sparsely(self, query: Tensor, visible: Tensor, scale: float) -> Tensor | None:
        keys, values = self.buffers
        return self.attend_to_some(query, keys, values, visible, scale) if self.reads_some else None

    def end_chunk(self, column: int, is_prompt: bool, memo: Memo) -> None:
        """Quantise a prompt's image entries, except for the newest, which do not fill a block."""
        if is_prompt:
            with selecting(self.buffers[0].device):
                self._follow(once(memo, _layout, self.slots, self.packed_width, True, None))

    def trim(self, memo: Memo, was_cropped: bool) -> None:
        if was_cropped or max(self.slots.counts) < self.slots.width:
            seen = self.state.tokens_seen(self.spec.index) if was_cropped else None
            self._follow(once(memo, _layout, self.slots, self.packed_width, False, seen))

    def _follow(self, layout: Layout | None) -> None:
        if layout is None:
            return
        if layout.to_pack.numel():
            entries = _taken([x.detach() for x in self.buffers], layout.to_pack[:, None])
            new = self.method.pack(*(x.unflatten(2, (-1, BLOCK)) for x in entries))
            self.blocks = (
                [torch.cat(x, dim=2) for x in zip(self.blocks, new, strict=True)] if self.blocks else new
            )
        self.blocks = _taken(self.blocks, layout.blocks[:, None]) if layout.blocks.numel() else ()
        self._replace(_taken(self.buffers, layout.whole[:, None]), layout.slots)

    def change_rows(self, change: Callable[[Tensor], Tensor], rows: list[int], memo: Memo) -> None:
        super().change_rows(change, rows, memo)
        self.blocks = [change(x) for x in self.blocks]


class QuantisedGroup(GrowingGroup):
    """New entries are stored whole, after the blocks."""

    layers: Sequence[QuantisedLayer]

    def attend(
        self, member: int, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        layer, outputs = self.layers[member], []
        if layer.reads_some or self.attention.backend == "sdpa":
            attend = layer.attend_to_some if layer.reads_some else layer.attend_fused
            for i in range(query.shape[2]):  # each token chooses its own blocks, and the kernel takes one
                visible = None if self.visible is None else self.visible[:, 0, i]
                if (output := attend(query[:, :, i : i + 1], key, value, visible, scale)) is None:
                    break
                outputs.append(output)
        if outputs:
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None
        return super().attend(member, backend, query, *layer.unpacked(key, value), scale)
