"""SmolVLM, SmolVLM2 and Idefics3: a mosaic of tiles and then a thumbnail, with text markers around each.

    <wrap><row_1_col_1>tile<wrap><row_1_col_2>tile \\n ... \\n\\n <wrap><global-img>thumbnail<wrap>

The config does not name these markers, so the layout is read from where `<wrap>` recurs.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, repeat
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlmprune.errors import OptionError
from vlmprune.models.base import Family, Inputs
from vlmprune.models.markup import DOCTAGS
from vlmprune.plan.options import whole_number
from vlmprune.spans import ImageSpan, Tile

MOST_NEWLINES = 2
MOST_TILES_ACROSS = 6  # the last marker that the models know is <row_6_col_6>
SMOLVLM_256M, GRANITE_DOCLING_258M = (30, 576, 49280, 768), (30, 576, 100352, 768)  # see `_signature`


def _signature(config: Any) -> tuple[int, ...] | None:
    """The sizes by which a checkpoint is known, wherever its files lie. Its fine-tunes share them."""
    if config.model_type != "idefics3":
        return None
    text = config.text_config
    return text.num_hidden_layers, text.hidden_size, text.vocab_size, config.vision_config.hidden_size


def is_smolvlm_256m(config: Any) -> bool:
    """SmolDocling has the same sizes, but its config lacks this old setting, which saved copies keep."""
    return _signature(config) == SMOLVLM_256M and hasattr(config.text_config, "use_bfloat16")


class Idefics3(Family):
    """SmolVLM, SmolVLM2 and Idefics3, including granite-docling-258M and SmolDocling.

    An image becomes a grid of tiles and a thumbnail. This is the only family on which `ink` accepts
    `resolution="auto"`. On SmolVLM2, a video frame is always one tile, whatever `--longest-edge` says.

    granite-docling-258M ships with `use_cache` off, so pass `use_cache=True` to `generate`. The commands do
    that for you.

    `auto` has been measured only on SmolVLM-256M-Instruct and granite-docling-258M. On the former, an
    `effort` below 0.5 also lowers the resolution. The `"middle"` schedule of cache methods was fitted to
    SmolVLM.

    `auto` chooses `ink`. A video must be passed as images of its frames.
    """

    model_classes = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    decoder_path = "model.text_model"
    tower_path, projector_path = "model.vision_model", "model.connector.modality_projection"
    resizable = tiled = names_tiles = pads_with_empty_tiles = True
    auto_plan = "ink"
    image_inputs = ("pixel_values", "pixel_attention_mask")

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.wrap_token_id: int | None = getattr(processor, "fake_image_token_id", None)
        vision = self.config.vision_config
        side = int(vision.image_size // vision.patch_size // self.config.scale_factor)
        self.tile = Tile(side, side)

    @classmethod
    def was_measured_on(cls, config: Any) -> bool:
        return is_smolvlm_256m(config) or _signature(config) == GRANITE_DOCLING_258M

    @classmethod
    def auto_retiles(cls, config: Any) -> bool:
        """Not on this class's page readers, which give positions relative to the prompt's tiles."""
        return is_smolvlm_256m(config)

    @classmethod
    def page_prompt_for(cls, tokenizer: Any) -> str | None:
        return "Convert this page to docling." if DOCTAGS in tokenizer.get_added_vocab() else None

    def layout_token_ids(self) -> list[int]:
        return super().layout_token_ids() + ([] if self.wrap_token_id is None else [self.wrap_token_id])

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        pixels = inputs.get("pixel_values")
        return repeat([self.tile]) if pixels is None else [[self.tile]] * int(_real_tiles(pixels).sum())

    def locate(self, rows: list[list[int]], inputs: Inputs) -> list[list[ImageSpan]]:
        return [self._locate_row(ids) if self.modalities(inputs) else [] for ids in rows]

    def _locate_row(self, ids: list[int]) -> list[ImageSpan]:
        starts = [start for run in self._runs(ids, self.tile) for start in run]
        if not starts:
            return []
        tile_tokens = self.tile.tokens
        wrap = self._wrap_token(ids, starts, tile_tokens)

        def span(mosaic: list[list[int]], whole: int) -> ImageSpan:
            tiles = [
                replace(self.tile, start=start, place=(row, column), mosaic=(len(mosaic), len(line)))
                for row, line in enumerate(mosaic)
                for column, start in enumerate(line)
            ]
            tiles.append(replace(self.tile, start=whole, thumbnail=bool(mosaic)))
            end = whole + tile_tokens
            return ImageSpan(tuple(tiles), end + (ids[end : end + 1] == [wrap]))

        spans = []
        for *mosaic, last in _lines_by_image(ids, starts, tile_tokens, wrap):
            if len(last) == 1 and len({len(line) for line in mosaic}) <= 1:
                spans.append(span(mosaic, last[0]))
            else:  # not the processor's layout, so nothing says that these tiles belong together
                spans += [span([], start) for line in (*mosaic, last) for start in line]
        return spans

    def _wrap_token(self, ids: list[int], starts: list[int], tile_tokens: int) -> int:
        if self.wrap_token_id is not None:
            return self.wrap_token_id
        end = starts[-1] + tile_tokens
        return ids[end] if end < len(ids) else ids[max(0, starts[-1] - 2)]

    def select(self, modality: str, inputs: Inputs, by_row: list[list[int]]) -> dict[str, Any]:
        real = _real_tiles(inputs["pixel_values"])
        given = {name: inputs[name][real] for name in self.image_inputs if inputs.get(name) is not None}
        return {name: pad_sequence([tiles[row] for row in by_row], True) for name, tiles in given.items()}

    @classmethod
    def set_longest_edge(cls, processor: Any, pixels: int) -> None:
        image_processor = processor.image_processor
        most = MOST_TILES_ACROSS * image_processor.max_image_size["longest_edge"]
        if whole_number("longest_edge", pixels, least=1) > most:
            raise OptionError(f"longest_edge may be {most} at most for this model, not {pixels}")
        image_processor.size = type(image_processor.size)(longest_edge=pixels)

    def longest_edge_for(self, processor: Any, sizes: Sequence[tuple[int, int]], tokens: int) -> int | None:
        image_processor = processor.image_processor
        tile, current = image_processor.max_image_size["longest_edge"], image_processor.size["longest_edge"]

        def tiles(edge: int, width: int, height: int) -> int:
            # The long side is stretched to whole tiles first, and the short one follows it.
            along = math.ceil(edge / tile)
            across = math.ceil(max(1, int(along * tile * min(width, height) / max(width, height))) / tile)
            return along * across + (along > 1)

        def miss(edge: int) -> int:
            return abs(sum(tiles(edge, *size) for size in sizes) * self.tile.tokens - tokens)

        nearest = min([*range(tile, current, tile), current], key=miss)
        return None if nearest == current else int(nearest)


def _real_tiles(pixels: Tensor) -> Tensor:
    """[rows, tiles] from [rows, tiles, channels, height, width], where an all-zero tile is padding."""
    return pixels.flatten(2).any(dim=2)


def _lines_by_image(ids: list[int], starts: list[int], tile_tokens: int, wrap: int) -> list[list[list[int]]]:
    """The tiles' starts, by image and then by line."""
    images = [[[starts[0]]]]
    for previous, start in pairwise(starts):
        gap = ids[previous + tile_tokens : start]
        # Between two images, one wrap closes the first and another opens the second.
        if gap.count(wrap) != 1 or gap.index(wrap) > MOST_NEWLINES:
            images.append([[start]])
        elif gap[0] == wrap:
            images[-1][-1].append(start)
        else:
            images[-1].append([start])
    return images
