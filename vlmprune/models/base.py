"""What the engine needs to know of a model family."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

from vlmprune.errors import InputError, OptionError, UnsupportedError
from vlmprune.spans import Box, ImageSpan

# Decoders whose layers take one pair of cos/sin and attend causally with a plain softmax.
DECODERS = ("llama", "mistral", "qwen2", "qwen3")


class Family(ABC):
    name: ClassVar[str]
    model_classes: ClassVar[tuple[str, ...]]
    decoder_path: ClassVar[str]
    resizable: ClassVar[bool] = False  # whether a smaller picture makes fewer tokens
    pixel_inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)

    def __init__(self, model: Any, processor: Any = None) -> None:
        self.config = model.config
        self.image_token_id: int = self.config.image_token_id
        decoder = self.config.text_config.model_type
        if decoder not in DECODERS:
            raise UnsupportedError(
                f"{type(model).__name__} with a {decoder} decoder is not supported; "
                f"the decoder must be one of {', '.join(DECODERS)}"
            )
        if processor is not None and getattr(processor, "image_token_id", None) != self.image_token_id:
            raise InputError(
                f"this {type(processor).__name__} is not the model's processor: "
                f"it does not mark images with token {self.image_token_id}"
            )

    @abstractmethod
    def tile_tokens(self, inputs: Mapping[str, Any]) -> int:
        """The tokens that one encoded tile becomes in a call with these arguments."""

    @abstractmethod
    def locate(self, ids: list[int], first_position: int, tile_tokens: int) -> tuple[ImageSpan, ...]:
        """The images in one row's real tokens."""

    @abstractmethod
    def without_seen(self, inputs: Mapping[str, Any], seen: list[int], total: list[int]) -> dict[str, Any]:
        """The pixel inputs less each row's first `seen` tiles, or as they are if they do not hold `total`."""

    @abstractmethod
    def tile_inputs(self, inputs: Mapping[str, Any], tiles: slice) -> dict[str, Any]:
        """The encoder's inputs for some of the tiles of a batch of one."""

    @staticmethod
    @abstractmethod
    def view(image_processor: Any, width: int, height: int) -> Box:
        """The part of a picture that the encoder sees, in pixels. Padding takes it past the edges."""

    @classmethod
    def set_longest_edge(cls, image_processor: Any, pixels: int) -> None:
        raise OptionError(f"longest_edge does not apply to {cls.name} models, which see one fixed size")

    def longest_edge_for(
        self, image_processor: Any, sizes: Sequence[tuple[int, int]], tokens: int
    ) -> int | None:
        """The smaller size at which pictures make nearest to `tokens`; None to leave them as they are."""
        return None

    def tile_starts(self, ids: list[int], tile_tokens: int) -> Iterator[int]:
        start = 0
        for token, group in groupby(ids):
            length = len(list(group))
            if token == self.image_token_id:
                if length % tile_tokens:
                    raise UnsupportedError(
                        f"a run of {length} image tokens is not a whole number of {tile_tokens}-token tiles; "
                        "to feed a prompt in pieces, use generate's prefill_chunk_size"
                    )
                yield from range(start, start + length, tile_tokens)
            start += length
