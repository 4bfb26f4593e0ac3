"""Live models of the original `llava` package, whose prompts hold one placeholder for each image."""

from ast import literal_eval
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from vlmprune.errors import InputError, UnsupportedError
from vlmprune.models.anyres import anyres_grid
from vlmprune.models.base import IMAGE, Family, Inputs
from vlmprune.models.towers import Tower, transformer_in
from vlmprune.models.views import cropped_view
from vlmprune.spans import Box, Tile, View

PLACEHOLDER, IGNORED_LABEL = -200, -100


class LlavaOriginal(Family):
    """Models of the original `llava` package.

    The commands load its checkpoints without the package, as in `--model liuhaotian/llava-v1.5-7b`, with
    their own padding or tiling and their Vicuna or Mistral prompt. LoRA-only checkpoints and the 34B model
    with a ChatML prompt are refused.

    `prune` also works on models that the package has loaded. Its Llama class is tested against the
    transformers equivalent, and its Mistral class is untested. The package pins a transformers release that
    is too old, so install it with `pip install --no-deps llava-torch`. It has these limits:

    - A batch of unequal rows needs an attention mask, and `model.config.tokenizer_padding_side = "left"`.
    - Methods that change or read the encoder refuse a batch in which a row has only the package's dummy
      image.
    - A later turn needs the whole conversation with all its images. The package pads it again, so the rows of
      a batch must grow by equal amounts.
    - On transformers 5.24 and later, its `generate` works only while a plan is attached. Pass `pruning=False`
      for the stock answer.

    `auto` chooses `novel`. A video must be passed as images of its frames.
    """

    name = "llava_original"
    model_classes = ("LlavaLlamaForCausalLM", "LlavaMistralForCausalLM")
    decoder_path, projector_path = "model", "model.mm_projector"
    decoders = ("llava", "llava_llama", "llava_mistral")
    image_inputs = ("images", "image_sizes")
    takes_whole_conversation = tiled = True

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model)
        if self.clip is None:
            raise UnsupportedError(f"this {type(model).__name__} has no vision tower, so nothing to prune")

    @property
    def clip(self) -> Any:
        return self.model.get_vision_tower()

    def _token_ids(self) -> dict[str, int]:
        return {IMAGE: PLACEHOLDER}

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        # A row with no placeholder still uses up an entry of `images`.
        rows = (inputs["placeholders"] == PLACEHOLDER).sum(dim=1).tolist()
        numbers = iter(range(len(inputs["images"])))
        for count in rows:
            for _ in range(max(1, count)):
                if (number := next(numbers, None)) is None:
                    raise self.mismatch(
                        f"{sum(rows)} placeholders", f"one for each of {len(inputs['images'])} images"
                    )
                if count:
                    yield self._tiles(inputs, number)

    def _tiles(self, inputs: Inputs, number: int) -> list[Tile]:
        side, images = self.clip.num_patches_per_side, inputs["images"]
        square = Tile(side, side, before=int(self.clip.select_feature == "cls_patch"))
        if not isinstance(images, list) and images.ndim == 4:
            return [square]
        merging = getattr(self.config, "mm_patch_merge_type", "flat")
        if images[number].ndim == 3 or len(images[number]) == 1:
            return [replace(square, after=int("unpad" in merging))]
        if merging != "spatial_unpad":
            raise UnsupportedError(f"tiles with mm_patch_merge_type={merging!r} are not supported")
        pinpoints = self.config.image_grid_pinpoints
        pinpoints = literal_eval(pinpoints) if isinstance(pinpoints, str) else pinpoints
        size = tuple(self._required(inputs, "image_sizes")[number])[::-1]
        grid = anyres_grid(
            size, [x[::-1] for x in pinpoints], self.clip.config.image_size, side, rounded=float
        )
        return [replace(square, thumbnail=True), grid]

    def tower(self, modality: str) -> Tower:
        if not self.clip.is_loaded:
            raise UnsupportedError("this plan acts in the image encoder: call its load_model() first")
        module, projector = self.clip.vision_tower, self._part(self.projector_path)
        entry = self.model, "encode_images"
        return Tower(entry, module, *transformer_in(module), projector, self.clip.select_layer)

    def for_model(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # The package predates transformers' name for the cache.
        inputs, cache = dict(inputs), inputs.get("cache")
        if "cache" in inputs:
            del inputs["cache"]
            inputs["past_key_values"] = inputs.get("past_key_values") if cache is None else cache
        return inputs

    def as_decoded(self, inputs: Inputs, generating: bool) -> Inputs:
        """The package splices features in, truncates and pads again, and does not say where they went."""
        ids, mask, labels = inputs.get("input_ids"), inputs.get("attention_mask"), inputs.get("labels")
        if ids is None or inputs.get("images") is None or ids.shape[1] == 1:
            return inputs
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        if real.shape != ids.shape:
            raise InputError("with images, the llava package needs an attention_mask as long as input_ids")
        inputs = {**inputs, "placeholders": ids.masked_fill(~real, 0)}
        repeats, is_image = real.long(), real & (ids == PLACEHOLDER)
        repeats[is_image] = ids.new_tensor(self.entry_tokens(IMAGE, inputs))
        limit = getattr(self.config, "tokenizer_model_max_length", None)
        if limit is not None and (repeats.cumsum(dim=1)[is_image] > limit).any():
            raise InputError(
                f"the llava package would cut an image off at tokenizer_model_max_length={limit}"
            )
        side = getattr(self.config, "tokenizer_padding_side", "right")
        if generating and len(repeats.sum(dim=1).unique()) > 1 and (side != "left" or mask is None):
            raise InputError(
                "the llava package would answer from the padding of the shorter rows: "
                'pass an attention_mask, and set model.config.tokenizer_padding_side = "left"'
            )

        def spliced(values: torch.Tensor, padding: int) -> torch.Tensor:
            rows = [row.repeat_interleave(times)[:limit] for row, times in zip(values, repeats, strict=True)]
            return pad_sequence(rows, True, padding, "left" if side == "left" else "right")

        return {
            **inputs,
            "input_ids": spliced(ids, 0),
            "attention_mask": None if mask is None else spliced(mask, 0),
            "labels": None
            if labels is None
            else spliced(labels.masked_fill(is_image, IGNORED_LABEL), IGNORED_LABEL),
        }

    def prefix_length(self, inputs: Inputs) -> int:
        return max(
            (i + 1 for i, x in enumerate(inputs["input_ids"][0].tolist()) if x == PLACEHOLDER), default=0
        )

    def image_view(self) -> View:
        ratio = getattr(self.config, "image_aspect_ratio", None)
        return {"pad": _padded_view, "anyres": Family.view}.get(str(ratio), cropped_view)


def _padded_view(processor: Any, width: int, height: int, is_frame: bool) -> Box:
    side = max(width, height)
    left, top = -((side - width) // 2), -((side - height) // 2)
    return left, top, left + side, top + side
