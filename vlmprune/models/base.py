"""What the engine needs to know of a model family."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice, repeat
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from vlmprune.errors import InputError, OptionError, UnsupportedError
from vlmprune.models.towers import Tower, transformer_in
from vlmprune.spans import Box, ImageSpan, Tile, View

Inputs = Mapping[str, Any]
IMAGE, VIDEO = "image", "video"
# A key in a call's arguments: the modalities whose features are already in inputs_embeds.
MERGED = "vlmprune_merged"


def modality_of(image: ImageSpan) -> str:
    return IMAGE if image.frame is None else VIDEO


class Family(ABC):
    """The base class of model families, which say where a model's parts are and how images become tokens.

    A subclass sets `model_classes` and defines `pictures`. It may also define `videos` and `view`, and set
    the attributes below. All other members are private. vlmprune creates the instance, and gives it the
    model's config as `self.config`.

    The decoder is checked by its structure. Its attention must go through transformers' `AttentionInterface`,
    and its rotary embeddings must come from the decoder. One that does not fit is refused, with the reason.

    Attributes:
        model_classes: The names of the model classes. Their subclasses belong to the family too.
        image_inputs: The arguments of `forward` that have one entry for each image, with the pixels first.
        video_inputs: The same for videos. It is empty if the model has no video tokens.
        decoder_path: The decoder's path within the model.
        tower_path: The image encoder's path, for plans that change or read the encoder.
        projector_path: The projector's path, for the same plans.
        decoders: The `model_type`s of the decoders to accept. If it is empty, any that fits is accepted.

    Example:
        ```python
        from vlmprune import Family, Tile, register_family


        @register_family
        class VipLlava(Family):
            model_classes = ("VipLlavaForConditionalGeneration",)

            def pictures(self, inputs):
                vision = self.config.vision_config
                side = vision.image_size // vision.patch_size
                return [[Tile(side, side)] for _ in inputs["pixel_values"]]
        ```
    """

    name: ClassVar[str]
    model_classes: ClassVar[tuple[str, ...]]
    decoder_path: ClassVar[str] = "model.language_model"
    tower_path: ClassVar[str] = "model.vision_tower"
    projector_path: ClassVar[str] = "model.multi_modal_projector"
    after_projector: ClassVar[tuple[str, ...]] = ()  # the projector's other modules, if it has several
    decoders: ClassVar[tuple[str, ...]] = ()
    image_inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    video_inputs: ClassVar[tuple[str, ...]] = ()

    resizable: ClassVar[bool] = False  # whether `longest_edge` applies
    tiled: ClassVar[bool] = False  # whether an image can be tiles and a thumbnail
    encodes_tiles: ClassVar[bool] = True  # whether the encoder takes a batch of equal square tiles
    has_encoder: ClassVar[bool] = True  # False if patches are projected straight into the decoder
    auto_plan: ClassVar[str] = "tokens"  # or "pixelprune+tokens" or "ink"; see methods/auto.py
    spatial_positions: ClassVar[bool] = False  # whether a position has three axes (M-RoPE)
    takes_whole_conversation: ClassVar[bool] = False  # whether a later turn must bring the seen images again
    chat_template: ClassVar[str | None] = None  # for checkpoints that ship without one
    page_prompt: ClassVar[str | None] = None  # a page reader's prompt, from its model card
    is_measured: ClassVar[bool] = False  # whether `auto` is `ink`, and was measured on all its checkpoints
    names_tiles: ClassVar[bool] = False  # whether markers give each tile's place in the prompt
    pads_with_empty_tiles: ClassVar[bool] = False  # whether `pictures` only counts the non-zero tiles
    misorders_repeated_images: ClassVar[bool] = False  # whether stock beam search reorders the images
    overflows_float16: ClassVar[bool] = False
    two_way_layers: ClassVar[str] = "all"  # or "sliding": those in which `images_are_bidirectional` holds
    # Whether the tokens of such an image all see one another, even beyond the sliding window.
    images_overrule_window: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def __init__(self, model: Any, processor: Any = None) -> None:
        self.model, self.config = model, model.config
        self.token_ids = self._token_ids()
        self.tokenizer = getattr(processor, "tokenizer", None)  # for predictions that are given as text
        decoder = self.config.get_text_config().model_type
        if self.decoders and decoder not in self.decoders:
            raise UnsupportedError(
                f"{type(model).__name__} with a {decoder} decoder is not supported; "
                f"the decoder must be one of {', '.join(self.decoders)}"
            )
        if processor is not None:
            self._check_processor(processor)

    @classmethod
    def was_measured_on(cls, config: Any) -> bool:
        """Whether the family's `auto_plan` was measured on the model that has this config."""
        return False

    @classmethod
    def auto_retiles(cls, config: Any) -> bool:
        """Whether `auto` may also choose the resolution on the model that has this config."""
        return False

    @classmethod
    def page_prompt_for(cls, tokenizer: Any) -> str | None:
        """The `page_prompt` of the checkpoint that has this tokenizer."""
        return cls.page_prompt

    def bound_to(self, model: Any) -> Self:
        """A copy for this model, with its config as it is now; or, for None, one that holds no model."""
        family = copy.copy(self)
        family.model = model
        if model is not None:
            family.config = model.config
            family.token_ids = family._token_ids()
        return family

    @property
    def decoder(self) -> Any:
        try:
            return self.model.get_submodule(self.decoder_path)
        except AttributeError:
            name = type(self.model).__name__
            raise UnsupportedError(
                f"{name} has no {self.decoder_path}: set its family's decoder_path"
            ) from None

    @property
    def vocabulary_size(self) -> int:
        """The number of tokens that the model can both read and write."""
        embedded: int = self.model.get_input_embeddings().weight.shape[0]
        return min(embedded, int(self.config.get_text_config().vocab_size))

    @property
    def closing_token_id(self) -> int | None:
        """The marker that follows an image, if there is one."""
        return None

    def layout_token_ids(self) -> list[int]:
        """All the ids that `locate` must recognise."""
        return [*self.token_ids.values(), *([] if self.closing_token_id is None else [self.closing_token_id])]

    def _token_ids(self) -> dict[str, int]:
        video = {VIDEO: self.config.video_token_id} if self.video_inputs else {}
        return {IMAGE: self.config.image_token_id, **video}

    def is_token_of(self, modality: str, ids: Tensor) -> Tensor:
        """Which of these ids stand for an image, or for a video's frame."""
        return ids == self.token_ids[modality]

    def _check_processor(self, processor: Any) -> None:
        owners = (processor, getattr(processor, "tokenizer", None))
        if all(getattr(owner, "image_token_id", None) != self.token_ids[IMAGE] for owner in owners):
            raise InputError(
                f"this {type(processor).__name__} is not the model's processor: "
                f"it does not mark images with token {self.token_ids[IMAGE]}"
            )

    # Where the tokens are.

    @abstractmethod
    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        """Describe the tokens of each image in a call.

        Args:
            inputs: The keyword arguments of the call.

        Returns:
            For each image, its tiles in the order of their tokens.
        """

    def videos(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        """Describe the tokens of each video in a call. By default there are none.

        Args:
            inputs: The keyword arguments of the call.

        Returns:
            For each video, one tile for each frame.
        """
        return ()

    def input_names(self, modality: str, inputs: Inputs) -> tuple[str, ...]:
        return self.image_inputs if modality == IMAGE else self.video_inputs

    def pixels(self, modality: str, inputs: Inputs) -> Any:
        return inputs.get(self.input_names(modality, inputs)[0])

    def features(self, modality: str, inputs: Inputs) -> Any:
        """The features that were encoded in advance and passed instead of pixels, if any."""
        encoded = inputs.get("mm_encoder_outputs")
        if not isinstance(encoded, Mapping):
            encoded = {IMAGE: inputs.get("image_hidden_states") if encoded is None else encoded}
        return encoded.get(modality)

    def modalities(self, inputs: Inputs) -> list[str]:
        """The modalities that the call has pixels or features for. Otherwise an image id is just text."""
        return [
            x
            for x in self.token_ids
            if self.pixels(x, inputs) is not None
            or self.features(x, inputs) is not None
            or x in inputs.get(MERGED, ())
        ]

    def locate(self, rows: list[list[int]], inputs: Inputs) -> list[list[ImageSpan]]:
        """The images and frames in each row's real tokens."""
        try:
            waiting = {self.token_ids[x]: self._frames(x, inputs) for x in self.modalities(inputs)}
            return [list(self._find(ids, waiting)) for ids in rows]
        except KeyError as error:  # a family of the user's own, on features that came without their pixels
            raise InputError(
                f"{self.name} finds its image tokens by {error}, which this call lacks"
            ) from error

    def mismatch(self, found: str, expected: str) -> InputError:
        return InputError(
            f"the prompt's image tokens do not match its pixel inputs: it has {found}, where the {self.name} "
            f"family expects {expected}. Pass the processor's output whole; to feed a prompt in pieces, use "
            "generate's prefill_chunk_size; and in a family of your own, check the tiles from `pictures`"
        )

    def _frames(self, modality: str, inputs: Inputs) -> Iterator[tuple[Sequence[Tile], int | None]]:
        if modality == IMAGE:
            return ((tiles, None) for tiles in self.pictures(inputs))
        return (([tile], number) for video in self.videos(inputs) for number, tile in enumerate(video))

    def _find(self, ids: list[int], waiting: Mapping[int, Iterator[Any]]) -> Iterator[ImageSpan]:
        end = 0
        while (token := next((ids[i] for i in range(end, len(ids)) if ids[i] in waiting), None)) is not None:
            tiles, frame = next(waiting[token], ((), None))
            placed = []
            for tile in tiles:
                start = next((i for i in range(end, len(ids)) if ids[i] == token), len(ids))
                end = start + tile.tokens
                if ids[start:end] != [token] * tile.tokens:
                    run = next((i for i in range(start, len(ids)) if ids[i] != token), len(ids)) - start
                    raise self.mismatch(f"a run of {run} at position {start}", f"a tile of {tile.tokens}")
                placed.append(replace(tile, start=start))
            if not placed:
                raise self.mismatch(f"{ids.count(token)} in one row", str(ids[:end].count(token)))
            yield ImageSpan(tuple(placed), end + (ids[end : end + 1] == [self.closing_token_id]), frame)

    def _each_image(self, inputs: Inputs, tile: Tile) -> Iterable[Sequence[Tile]]:
        """For a family whose tiles are all alike, which therefore needs no pixels to place them."""
        pixels = self.pixels(IMAGE, inputs)
        return repeat([tile]) if pixels is None else [[tile]] * len(pixels)

    def _runs(self, ids: list[int], tile: Tile) -> Iterator[range]:
        """The starts of the tiles in each run of image tokens."""
        start = 0
        for token, group in groupby(ids):
            end = start + len(list(group))
            if token == self.token_ids[IMAGE]:
                if (end - start) % tile.tokens:
                    raise self.mismatch(
                        f"a run of {end - start} at position {start}", f"tiles of {tile.tokens}"
                    )
                yield range(start, end, tile.tokens)
            start = end

    def _required(self, inputs: Inputs, name: str) -> Any:
        if inputs.get(name) is None:
            raise InputError(
                f"this call lacks {name}, which says where image tokens lie: pass it from the processor"
            )
        return inputs[name]

    def prefix_length(self, inputs: Inputs) -> int:
        """The columns of a batch of one up to the end of its last image."""
        (images,) = self.locate(inputs["input_ids"].tolist(), inputs)
        return images[-1].end if images else 0

    # The pixel inputs.

    def entry_tokens(self, modality: str, inputs: Inputs, most: int | None = None) -> list[int]:
        """The tokens that each entry of the pixel inputs becomes. Without pixels, entries may never end."""
        entries = self.pictures(inputs) if modality == IMAGE else self.videos(inputs)
        return [sum(tile.tokens for tile in tiles) for tiles in islice(entries, most)]

    def select(self, modality: str, inputs: Inputs, by_row: list[list[int]]) -> dict[str, Any]:
        """The pixel inputs that hold only these entries, of which there is at least one."""
        chosen = [number for row in by_row for number in row]
        given = {x: inputs[x] for x in self.input_names(modality, inputs) if inputs.get(x) is not None}
        return {name: torch.as_tensor(entries)[chosen] for name, entries in given.items()}

    def tower(self, modality: str) -> Tower:
        module, projector = (self._part(path) for path in (self.tower_path, self.projector_path))
        used = getattr(self.config, "vision_feature_layer", -1)
        entry = self.model.base_model, f"get_{modality}_features"
        return Tower(entry, module, *transformer_in(module), projector, used)

    def project(self, features: Tensor) -> Tensor:
        """[M, width]: the image tokens made of these features, which are as `Tower.projector` takes them."""
        for path in (self.projector_path, *self.after_projector):
            features = self._part(path)(features)
        return features

    def _part(self, path: str) -> Any:
        try:
            return self.model.get_submodule(path)
        except AttributeError:
            raise UnsupportedError(
                f"this plan acts in the image encoder, and {type(self.model).__name__} has no {path}: "
                "set its family's tower_path and projector_path"
            ) from None

    # Where the pixels are.

    @staticmethod
    def view(processor: Any, width: int, height: int, is_frame: bool) -> Box:
        """Give the part of an image that the model sees after cropping or padding. By default it is all.

        Args:
            processor: The model's processor.
            width: The image's width in pixels.
            height: The image's height in pixels.
            is_frame: Whether it is a frame of a video.

        Returns:
            Left, top, right and bottom, in pixels. Padding takes the box past the image's edges.
        """
        return 0, 0, width, height

    def image_view(self) -> View:
        """`view` for this model. It goes into reports, so it must not hold on to the model."""
        return self.view

    @classmethod
    def set_longest_edge(cls, processor: Any, pixels: int) -> None:
        raise OptionError(f"longest_edge does not apply to {cls.name} models, which choose their own size")

    @classmethod
    def set_pixel_bounds(cls, processor: Any, least: int | None, most: int | None) -> None:
        remedy = "use longest_edge" if cls.resizable else "they choose their own size"
        raise OptionError(f"{'max' if most else 'min'}_pixels does not apply to {cls.name} models: {remedy}")

    def longest_edge_for(self, processor: Any, sizes: Sequence[tuple[int, int]], tokens: int) -> int | None:
        """The smaller size at which images make nearest to `tokens`; None to leave them as they are."""
        return None

    # How the model differs from a plain causal decoder behind a table of embeddings.

    def for_model(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """A forward call's arguments, as the model must get them."""
        return inputs

    def for_base_model(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The base model's arguments under a plan."""
        return inputs

    def as_decoded(self, inputs: Inputs, generating: bool) -> Inputs:
        """A call's arguments with an id, a mask entry and a label for each token that the decoder gets."""
        return inputs

    def rope_positions(self, ids: Tensor, real: Tensor, inputs: Inputs) -> Tensor:
        """[3, batch, columns] from 0, where the family has `spatial_positions`."""
        raise NotImplementedError(f"{self.name} has one position a token")

    def rotation(self, decoder: Any, layer: int, like: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """The cosines and sines that a layer uses for these positions."""
        by_kind = isinstance(getattr(decoder.rotary_emb, "rope_type", None), dict)
        kind = [decoder.config.layer_types[layer]] if by_kind else []
        return tuple(decoder.rotary_emb(like, position_ids, *kind))

    def images_are_bidirectional(self, inputs: Inputs) -> bool:
        """Whether an image's tokens attend to one another in both directions."""
        return False

    def take_deepstack_features(self, decoder_inputs: dict[str, Any]) -> Sequence[Tensor]:
        """Remove and return what the decoder would add after its first layers, each [image tokens, width]."""
        return ()
