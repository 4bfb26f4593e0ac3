"""One pass through a packed encoder, which takes whole images of any size.

The stock code places every patch, so the survivors keep their learned and rotary positions. Each layer then
runs on them alone, and hands back the full grid, which deepstack and the projector expect.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.stopwatch import selecting
from vlmprune.engine.vision.attention import Backend
from vlmprune.engine.vision.base import EncoderPass
from vlmprune.engine.vision.dropping import dropped_tokens
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.engine.vision.saliency import attention_mass
from vlmprune.engine.vision.survivors import Rows, Survivors
from vlmprune.errors import UnsupportedError
from vlmprune.models.patch_layout import Grid
from vlmprune.models.towers import Tower
from vlmprune.plan.plan import EncoderPlan
from vlmprune.spans import ImageSpan


class PackedPass(EncoderPass):
    """A *slot* is a row of a layer's stock input, with any batch flattened. A *cell* is a token of a grid."""

    def __init__(
        self, plan: EncoderPlan, tower: Tower, images: Sequence[ImageSpan], arguments: Mapping[str, Any]
    ) -> None:
        super().__init__(plan, tower, images, arguments)
        assert tower.layout is not None
        self.layout, self._grids = tower.layout, [grid_of(image) for image in images]
        self._cells = [rows * columns for rows, columns in self._grids]
        self._patch_grids: list[Grid] = []
        self._dropped = torch.zeros(sum(self._cells), dtype=torch.bool)  # by cell
        self._places: Tensor | None = None  # each cell's, if the layers get them in another order
        self._by_token: dict[bool, Rows] = {}  # the cells that embedders, and mergers, run on
        self._survivors: Survivors | None = None
        self._features: list[Tensor] = []
        # From the first layer's input: the slots of each cell, and those of each image.
        self._slots = self._kept = torch.empty(0)
        self._ranges: list[range] = []
        self._lengths: list[int] = []  # by image: its surviving slots

    def enter(self, arguments: dict[str, Any]) -> None:
        super().enter(arguments)
        pixels = arguments["pixel_values" if "pixel_values" in arguments else "hidden_states"].detach()
        self._patch_grids, merge = self.layout.patch_grids(self._grids, arguments), self.layout.merge
        merged = [(rows // merge, columns // merge) for rows, columns in self._patch_grids]
        if merged != self._grids or not self.layout.fits(pixels, self._grids):
            raise _mismatch()
        if self.layout.token_order is not None:
            self._places = self.layout.token_order(arguments)
        if self.method is None:
            return
        with selecting(pixels.device), torch.no_grad():
            if self.decided is None:
                self._dropped = dropped_tokens(self.method, self.layout, pixels, self._grids)
            else:
                self._dropped = self.decided.clone()
        ends = list(accumulate(self._cells))
        self._dropped[[ends[number] - 1 for number in self.open_ended]] = False
        if self._dropped.any():
            kept = ~self._dropped
            self._by_token[False] = Rows(kept, pixels.device)
            if not self.records:  # the projector lies within a merger, and is recorded for every cell
                placed = kept if self._places is None else kept[self._places.argsort()]
                self._by_token[True] = Rows(placed, pixels.device)

    def run_by_token(self, forward: Callable[..., Any], rows: Tensor, is_merger: bool) -> Any:
        if (kept := self._by_token.get(is_merger)) is None:
            return forward(rows)
        output = forward(kept.taken(rows.unflatten(0, (kept.total, -1))).flatten(0, 1))
        return kept.restored(output.unflatten(0, (kept.count, -1))).flatten(0, 1)

    def _begin(self, hidden: Tensor) -> None:
        layout, slots = self.layout, hidden.shape[:-1].numel()
        lengths = [layout.class_tokens + rows * columns for rows, columns in self._patch_grids]
        widths = [hidden.shape[1]] * len(lengths) if layout.images == "padded" else lengths
        if sum(widths) != slots:
            raise _mismatch()
        starts, by_token = [0, *accumulate(widths)][:-1], cache(layout.by_token)
        self._ranges = [range(start, start + n) for start, n in zip(starts, lengths, strict=True)]
        pairs = zip(self._patch_grids, starts, strict=True)
        self._slots = torch.cat([by_token(grid) + (start + layout.class_tokens) for grid, start in pairs])
        if self._places is not None:
            self._slots = self._slots[self._places]
        self._kept = torch.cat([torch.arange(x) < n for x, n in zip(widths, lengths, strict=True)])
        self._kept[self._slots[self._dropped]] = False
        if self._dropped.any():
            self._survivors = Survivors(self._kept, hidden)
            self._lengths = [int(own.sum()) for own in self._kept.split(widths)]
            self.splits_attention = layout.images != "cu_seqlens"

    def run_layer(self, number: int, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        self._layer = number
        if number == 0:
            self._begin(inputs["hidden_states"])
        return forward(**inputs) if self._survivors is None else self._survivors.run(forward, inputs)

    def attend(
        self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float
    ) -> Any:
        if self.records and self._layer == self.last_used:
            with selecting(query.device):
                for queries, keys in zip(self._apart(query.detach()), self._apart(key.detach()), strict=True):
                    if (group := queries.shape[1] // keys.shape[1]) > 1:
                        keys = keys.repeat_interleave(group, dim=1)
                    self._masses.append(attention_mass(queries, keys, scale, self.layout.class_tokens > 0)[0])
                    if self.records_keys:
                        self._last_keys.append(keys[0].mean(dim=0, dtype=torch.float32))
        if not self.splits_attention:
            return backend.stock(query, key, value, mask)
        images = zip(*map(self._apart, (query, key, value)), strict=True)
        return torch.cat([backend.stock(*states, None)[0] for states in images], dim=1), None

    def _apart(self, states: Tensor) -> Sequence[Tensor]:
        """From [batch, heads, slots, dim], the runs of real slots that attend to one another."""
        if self.layout.images == "cu_seqlens":  # the stock layer has split them
            return [states]
        if self._survivors is not None:
            return states.split(self._lengths, dim=2)
        if self.layout.images == "padded":
            return [x[None, :, : len(own)] for x, own in zip(states, self._ranges, strict=True)]
        return states.split([len(own) for own in self._ranges], dim=2)

    def record_features(self, features: Tensor) -> None:
        self._features.append(features.flatten(0, -2))  # some projectors are called once for each image

    def outputs(self) -> list[EncoderOutput]:
        self._check_recorded(bool(self._features))
        with selecting(self._features[0].device if self._features else torch.device("cpu")):
            return list(self._outputs())

    def _outputs(self) -> Iterator[EncoderOutput]:
        features, saliency, keys = self._recorded()
        for number, (image, dropped) in enumerate(
            zip(self.images, self._dropped.split(self._cells), strict=True)
        ):
            rows, columns = self._patch_grids[number]
            yield EncoderOutput(
                skipped=among_tokens(image, dropped),
                effort=among_tokens(image, (~dropped).float()),
                tiles=1,
                tiles_encoded=1,
                patches=rows * columns,
                patches_layer_average=rows * columns - float(dropped.sum()) * self.layout.merge**2,
                features=among_tokens(image, features[number]) if features else None,
                saliency=among_tokens(image, saliency[number]) if saliency else None,
                keys=among_tokens(image, keys[number]) if keys else None,
            )

    def _recorded(self) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        """The features, the saliency and the keys of each image's cells."""
        if not self.records:
            return (), (), ()
        features, masses = torch.cat(self._features), torch.cat(self._masses)
        if self._places is not None:
            features = features[upload(self._places, features.device)]
        # The masses are those of the kept slots, and a dropped slot reads the zero before them.
        numbers = upload((self._kept.cumsum(dim=0) * self._kept)[self._slots], masses.device)
        saliency = torch.nn.functional.pad(masses, (1, 0))[numbers].sum(dim=1)
        keys: Sequence[Tensor] = ()
        if self.records_keys:
            by_slot = torch.nn.functional.pad(torch.cat(self._last_keys), (0, 0, 1, 0))
            keys = by_slot[numbers].mean(dim=1).split(self._cells)
        return features.split(self._cells), saliency.split(self._cells), keys


def grid_of(image: ImageSpan) -> Grid:
    tile = image.tiles[0]  # an image whose rows are marked in the prompt has a tile for each
    return tile.rows * tile.mosaic[0], tile.columns * tile.mosaic[1]


def among_tokens(image: ImageSpan, cells: Tensor) -> Tensor:
    """By token, with zeros for those that show nothing, such as newlines."""
    if len(cells) == image.tokens:
        return cells
    boxes = image.boxes()
    shown = upload((boxes[:, 2] > boxes[:, 0]).nonzero()[:, 0], cells.device)
    return cells.new_zeros(image.tokens, *cells.shape[1:]).index_copy_(0, shown, cells)


def _mismatch() -> UnsupportedError:
    return UnsupportedError(
        "the encoder got other patches than the prompt's images have: pass pixels for just the images in "
        "the prompt; and in a family of your own, check the tower's layout"
    )
