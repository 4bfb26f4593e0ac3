"""Granite Docling: Idefics3's mosaic and thumbnail, with deepstack features and a choice of two token sizes.

    <wrap><row_1_col_1>tile<wrap><row_1_col_2>tile \\n ... \\n\\n <wrap><global-img>thumbnail<wrap>

An image of one tile has no thumbnail. The config does not name the markers, so they are read from the first.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby, repeat
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlmprune.errors import UnsupportedError
from vlmprune.models.base import IMAGE, Family, Inputs
from vlmprune.plan.options import whole_number
from vlmprune.spans import ImageSpan, Tile


class GraniteDocling(Family):
    """Granite Docling models with deepstack features, which have a model class of their own.

    An image becomes a grid of tiles and a thumbnail. `fine_route="auto"` is refused, because it adds image
    tokens inside the model. The projector takes only whole tiles, so `ImageTokens.project` is refused too.

    `auto` chooses `ink`. A video must be passed as images of its frames.
    """

    name = "granite_docling"
    model_classes = ("GraniteDoclingForConditionalGeneration",)
    decoder_path = "model.text_model"
    tower_path, projector_path = "model.vision_model", "model.vision_model.connector.ln_in"
    image_inputs = ("pixel_values", "pixel_attention_mask")  # the mask is by tile, not by pixel
    resizable = tiled = True
    auto_plan = "ink"
    page_prompt = "<doclang>"

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        if (
            len(self.config.vision_config.deepstack_visual_indexes)
            >= self.config.text_config.num_hidden_layers
        ):
            raise UnsupportedError(
                "deepstack features that follow the decoder's last layer are not supported"
            )

    def project(self, features: Tensor) -> Tensor:
        raise UnsupportedError("this model's projector takes only whole tiles: merge tokens.hidden instead")

    def _tile(self, is_fine: bool) -> Tile:
        vision = self.config.vision_config
        side = vision.image_size // vision.patch_size // vision.scale_factor * (2 if is_fine else 1)
        return Tile(side, side)

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        tile, real = self._tile(bool(inputs.get("fine_route"))), inputs.get("pixel_attention_mask")
        return repeat([tile]) if real is None else [[tile]] * int(real.sum())

    def locate(self, rows: list[list[int]], inputs: Inputs) -> list[list[ImageSpan]]:
        if inputs.get("fine_route") == "auto":
            raise UnsupportedError(
                "fine_route='auto' adds image tokens inside the model, so they cannot be found: ask "
                "model.model.predict_fine_route, and give its answer to the processor and the model"
            )
        return [self._locate_row(ids) if self.modalities(inputs) else [] for ids in rows]

    def _locate_row(self, ids: list[int]) -> list[ImageSpan]:
        by_tokens = {tile.tokens: tile for tile in map(self._tile, (False, True))}
        images: list[list[Tile]] = []
        start = 0
        for token, run in groupby(ids):
            length = len(list(run))
            if token == self.token_ids[IMAGE]:
                if length not in by_tokens:
                    raise self.mismatch(
                        f"a run of {length} at position {start}", f"a tile of {min(by_tokens)}"
                    )
                if not images or ids[start - 1] == ids[images[0][0].start - 1]:  # <row_1_col_1>
                    images.append([])
                images[-1].append(replace(by_tokens[length], start=start))
            start += length
        return [span for tiles in images for span in _spans(ids, tiles)]

    def select(self, modality: str, inputs: Inputs, by_row: list[list[int]]) -> dict[str, Any]:
        real = self._required(inputs, "pixel_attention_mask")
        given = {name: inputs[name][real] for name in self.image_inputs if inputs.get(name) is not None}
        return {name: pad_sequence([tiles[row] for row in by_row], True) for name, tiles in given.items()}

    def take_deepstack_features(self, decoder_inputs: dict[str, Any]) -> Sequence[Tensor]:
        return decoder_inputs.pop("deepstack_visual_embeds", None) or ()

    @classmethod
    def set_longest_edge(cls, processor: Any, pixels: int) -> None:
        """It bounds the number of tiles, so their area is held to that of a square of this edge."""
        images = processor.image_processor
        side = images.size["height"]
        images.max_patches = whole_number("longest_edge", pixels, least=side) ** 2 // side**2
        images.min_patches = min(images.min_patches, images.max_patches)
        images.dense_max_patches = min(images.dense_max_patches, images.max_patches)

    def longest_edge_for(self, processor: Any, sizes: Sequence[tuple[int, int]], tokens: int) -> int | None:
        images = processor.image_processor

        def miss(most: int | None) -> int:
            names = ("min_patches", "max_patches", "dense_max_patches")
            bounds = {name: min(getattr(images, name), most) for name in names} if most else {}
            tiles = sum(images.get_number_of_image_patches(h, w, bounds) for w, h in sizes)
            return abs(tiles * self._tile(False).tokens - tokens)

        nearest = min([None, *range(1, images.max_patches)], key=miss)
        return None if nearest is None else math.ceil(images.size["height"] * math.sqrt(nearest))


def _spans(ids: list[int], tiles: list[Tile]) -> list[ImageSpan]:
    """One, unless the tiles are not laid out as the processor does it."""
    *mosaic, last = tiles
    ends, wrap = [tile.start + tile.tokens for tile in tiles], ids[max(0, tiles[0].start - 2)]
    columns = next((i + 1 for i, end in enumerate(ends[:-1]) if ids[end] != wrap), 0)
    if not columns or len(mosaic) % columns:
        return [ImageSpan((tile,), end) for tile, end in zip(tiles, ends, strict=True)]
    shape = len(mosaic) // columns, columns
    placed = [replace(tile, place=divmod(i, columns), mosaic=shape) for i, tile in enumerate(mosaic)]
    end = ends[-1] + (ids[ends[-1] : ends[-1] + 1] == [wrap])
    return [ImageSpan((*placed, replace(last, thumbnail=True)), end)]
