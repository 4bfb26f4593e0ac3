"""SmolVLM and Idefics3: a mosaic of tiles and then a thumbnail, with text markers around each.

    <wrap><row_1_col_1>tile<wrap><row_1_col_2>tile \\n ... \\n\\n <wrap><global-img>thumbnail<wrap>

The config does not name these markers, so the layout is read from where `<wrap>` recurs.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch.nn.utils.rnn import pad_sequence

from vlmprune.errors import OptionError
from vlmprune.models.base import Family
from vlmprune.options import whole_number
from vlmprune.spans import Box, ImageSpan, Tile

MOST_NEWLINES = 2
MOST_TILES_ACROSS = 6  # the last marker that the models know is <row_6_col_6>


class Idefics3(Family):
    name = "idefics3"
    model_classes = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    decoder_path = "model.text_model"
    resizable = True
    pixel_inputs = ("pixel_values", "pixel_attention_mask")

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.wrap_token_id: int | None = getattr(processor, "fake_image_token_id", None)

    def tile_tokens(self, inputs: Mapping[str, Any]) -> int:
        vision = self.config.vision_config
        return int(vision.image_size // vision.patch_size // self.config.scale_factor) ** 2

    def locate(self, ids: list[int], first_position: int, tile_tokens: int) -> tuple[ImageSpan, ...]:
        starts = list(self.tile_starts(ids, tile_tokens))
        if not starts:
            return ()
        wrap = self._wrap_token(ids, starts, tile_tokens)
        side = math.isqrt(tile_tokens)

        def span(mosaic: list[list[int]], whole: int) -> ImageSpan:
            tiles = [
                Tile(first_position + start, tile_tokens, side, (row, column), (len(mosaic), len(line)))
                for row, line in enumerate(mosaic)
                for column, start in enumerate(line)
            ]
            tiles.append(Tile(first_position + whole, tile_tokens, side, thumbnail=bool(mosaic)))
            end = whole + tile_tokens
            return ImageSpan(tuple(tiles), first_position + end + (ids[end : end + 1] == [wrap]))

        spans = []
        for *mosaic, last in _lines_by_picture(ids, starts, tile_tokens, wrap):
            if len(last) == 1 and len({len(line) for line in mosaic}) <= 1:
                spans.append(span(mosaic, last[0]))
            else:  # not the processor's layout, so nothing says that these tiles belong together
                spans += [span([], start) for line in (*mosaic, last) for start in line]
        return tuple(spans)

    def _wrap_token(self, ids: list[int], starts: list[int], tile_tokens: int) -> int:
        if self.wrap_token_id is not None:
            return self.wrap_token_id
        end = starts[-1] + tile_tokens
        return ids[end] if end < len(ids) else ids[max(0, starts[-1] - 2)]

    def without_seen(self, inputs: Mapping[str, Any], seen: list[int], total: list[int]) -> dict[str, Any]:
        given = {name: inputs[name] for name in self.pixel_inputs if inputs.get(name) is not None}
        # [rows, tiles, channels, height, width], where an all-zero tile is padding
        tiles = given["pixel_values"].flatten(2).any(dim=2).sum(dim=1)
        if tiles.tolist() != total:
            return given
        if seen == total:
            return {}
        spans = list(enumerate(zip(seen, total, strict=True)))
        return {
            name: pad_sequence([rows[i, a:b] for i, (a, b) in spans], batch_first=True)
            for name, rows in given.items()
        }

    def tile_inputs(self, inputs: Mapping[str, Any], tiles: slice) -> dict[str, Any]:
        return {name: inputs[name][:, tiles] for name in self.pixel_inputs if name in inputs}

    @staticmethod
    def view(image_processor: Any, width: int, height: int) -> Box:
        return 0, 0, width, height  # stretched to fit the tiles, never cropped

    @classmethod
    def set_longest_edge(cls, image_processor: Any, pixels: int) -> None:
        most = MOST_TILES_ACROSS * image_processor.max_image_size["longest_edge"]
        if whole_number("longest_edge", pixels, least=1) > most:
            raise OptionError(f"longest_edge may be {most} at most for this model, not {pixels}")
        image_processor.size = type(image_processor.size)(longest_edge=pixels)

    def longest_edge_for(
        self, image_processor: Any, sizes: Sequence[tuple[int, int]], tokens: int
    ) -> int | None:
        tile, current = image_processor.max_image_size["longest_edge"], image_processor.size["longest_edge"]

        def tiles(edge: int, width: int, height: int) -> int:
            # The long side is stretched to whole tiles first, and the short one follows it.
            along = math.ceil(edge / tile)
            across = math.ceil(max(1, int(along * tile * min(width, height) / max(width, height))) / tile)
            return along * across + (along > 1)

        def miss(edge: int) -> int:
            return abs(sum(tiles(edge, *size) for size in sizes) * self.tile_tokens({}) - tokens)

        nearest = min([*range(tile, current, tile), current], key=miss)
        return None if nearest == current else int(nearest)


def _lines_by_picture(
    ids: list[int], starts: list[int], tile_tokens: int, wrap: int
) -> list[list[list[int]]]:
    """The tiles' starts, by picture and then by line."""
    pictures = [[[starts[0]]]]
    for previous, start in pairwise(starts):
        gap = ids[previous + tile_tokens : start]
        # Between two pictures, one wrap closes the first and another opens the second.
        if gap.count(wrap) != 1 or gap.index(wrap) > MOST_NEWLINES:
            pictures.append([[start]])
        elif gap[0] == wrap:
            pictures[-1][-1].append(start)
        else:
            pictures[-1].append([start])
    return pictures
