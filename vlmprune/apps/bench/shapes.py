"""Well-known models with random weights, at their true size or scaled to a CPU, and requests for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from math import prod
from typing import TYPE_CHECKING, Any

from vlmprune.errors import OptionError, suggestion
from vlmprune.io.load_options import AS_SHIPPED, LoadOptions

if TYPE_CHECKING:  # `vlmprune --help` lists the shapes, and must not wait for it
    import torch
    from PIL import Image

IMAGE_ID, MARKER_ID, FIRST_WORD, WORDS = 1, 2, 3, 44
PAGE_PIXELS = 1024**2  # about a thousand tokens
CPU_WIDTH, CPU_HEAD, CPU_VOCABULARY = 512, 64, 1000
CLIP = {"model_type": "clip_vision_model", "image_size": 336, "hidden_size": 1024, "intermediate_size": 4096}
SIGLIP = {
    "model_type": "siglip_vision_model",
    "image_size": 384,
    "hidden_size": 1152,
    "intermediate_size": 4304,
}
TOKEN_SIZED_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_hidden_layers": 2,
}
QWEN_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
Row = tuple[float, tuple[int, int], int]  # its share of the images, an image's height and width, and words
# The rows of a ragged batch, in turn.
RAGGED: tuple[Row, ...] = (
    (1, (672, 672), WORDS),
    (0.75, (336, 672), 2 * WORDS),
    (0.5, (672, 500), 20),
    (0.25, (336, 1008), 140),
)


@dataclass(frozen=True)
class Shape:
    kind: str  # how the names of its transformers classes begin
    decoder: str
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int
    tower: dict[str, Any]
    pictures: int = 1

    def narrowed(self, width: int) -> Shape:
        if width % CPU_HEAD:
            raise OptionError(f"width must be a multiple of {CPU_HEAD}, not {width}")
        heads = width // CPU_HEAD
        kv_heads = next(
            x for x in range(max(1, heads * self.kv_heads // self.heads), 0, -1) if heads % x == 0
        )
        return replace(self, width=width, mlp=width * self.mlp // self.width, heads=heads, kv_heads=kv_heads)

    def _text_config(self) -> dict[str, Any]:
        return {
            "model_type": self.decoder,
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "num_hidden_layers": self.layers,
            "max_position_embeddings": 2**20,
            "pad_token_id": 0,
            "eos_token_id": None,
        }

    def _settings(self) -> dict[str, Any]:
        return {"vision_config": {"patch_size": 14, **self.tower}}

    def config(self) -> Any:
        import transformers

        kind = getattr(transformers, f"{self.kind}Config")
        return kind(text_config=self._text_config(), image_token_id=IMAGE_ID, **self._settings())

    def model(self, device: torch.device, dtype: torch.dtype, options: LoadOptions = AS_SHIPPED) -> Any:
        import torch
        from transformers import AutoModelForImageTextToText

        from vlmprune.io.loading.arguments import pretrained_arguments
        from vlmprune.io.loading.checkpoint import reading
        from vlmprune.models import family_for

        family = family_for([f"{self.kind}ForConditionalGeneration"])
        arguments = pretrained_arguments(options, family, device, dtype)
        with torch.random.fork_rng(), device:
            torch.manual_seed(0)
            model = AutoModelForImageTextToText.from_config(self.config(), dtype=dtype).eval()
        if not options.given():
            return model
        with reading(self.kind):  # only loading can quantise
            weights = model.state_dict()
            return type(model).from_pretrained(None, config=self.config(), state_dict=weights, **arguments)

    def request(self, model: Any, batch: int) -> dict[str, Any]:
        return self.request_of(model, [RAGGED[i % len(RAGGED)] for i in range(batch)])

    def _pixels(
        self, sizes: Sequence[tuple[int, int]], counts: Sequence[int], generator: torch.Generator
    ) -> dict[str, Any]:
        """`sizes` are by image, and `counts` by row."""
        import torch

        edge, inputs = self.tower["image_size"], {}
        tiles: tuple[int, ...] = ()
        if self.kind != "Llava":
            inputs["image_sizes"], tiles = torch.tensor(sizes), (5,)
        if self.kind == "LlavaOnevision":
            inputs["batch_num_images"], tiles = torch.tensor(counts), (5 if 1 in counts else 1,)
        return {"pixel_values": torch.randn(len(sizes), *tiles, 3, edge, edge, generator=generator), **inputs}

    def _image_ids(self, tokens: int) -> list[int]:
        return [IMAGE_ID] * tokens

    def request_of(self, model: Any, rows: Sequence[Row]) -> dict[str, Any]:
        """Ragged rows, padded on the left: each one's images, with half of its words on either side."""
        import torch
        from torch.nn.utils.rnn import pad_sequence

        from vlmprune.models import family_of

        counts = [max(1, round(share * self.pictures)) for share, _, _ in rows]
        sizes = [size for (_, size, _), count in zip(rows, counts, strict=True) for _ in range(count)]
        generator = torch.Generator().manual_seed(0)
        inputs = self._pixels(sizes, counts, generator)
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        tokens = iter(family_of(model)(model).entry_tokens("image", inputs))
        ids = []
        for (_, _, words), count in zip(rows, counts, strict=True):
            before, after = torch.randint(
                FIRST_WORD, self.vocabulary, (words,), generator=generator
            ).tensor_split(2)
            images = [x for _ in range(count) for x in self._image_ids(next(tokens))]
            ids.append(torch.cat([before, torch.tensor(images), after]))
        inputs["input_ids"] = pad_sequence(ids, batch_first=True, padding_side="left")
        inputs["attention_mask"] = (inputs["input_ids"] > 0).long()
        return {name: tensor.to(model.device) for name, tensor in inputs.items()}


@dataclass(frozen=True)
class PageShape(Shape):
    """With Qwen3-VL's packed encoder, whose cost under a plan depends on the image. So it is shown pages."""

    pages: tuple[Image.Image, ...] = ()  # in turn; by default, a typeset one
    area: int = PAGE_PIXELS  # the most pixels of a page in the longest row

    def _text_config(self) -> dict[str, Any]:
        is_hybrid, head = self.kind == "Qwen3_5", self.width // self.heads
        pairs, key_heads = head // (8 if is_hybrid else 2), max(1, self.width // 256)
        across = pairs * 5 // 16
        rope = {"rope_type": "default", "mrope_section": [pairs - 2 * across, across, across]}
        recurrent = {"linear_num_key_heads": key_heads, "linear_num_value_heads": 2 * key_heads}
        own = {"head_dim": head, "rope_parameters": rope, **(recurrent if is_hybrid else {})}
        return super()._text_config() | own

    def _settings(self) -> dict[str, Any]:
        vision = {**self.tower, "out_hidden_size": self.width}
        if self.kind == "Qwen3VL":  # each goes into a decoder layer of its own, and none after the last
            depths = [self.tower["depth"] * n // 27 for n in (8, 16, 24)]
            vision["deepstack_visual_indexes"] = sorted(set(depths))[: self.layers - 1]
        return {"vision_config": vision, "vision_start_token_id": MARKER_ID, "vision_end_token_id": MARKER_ID}

    def _pixels(
        self, sizes: Sequence[tuple[int, int]], counts: Sequence[int], generator: torch.Generator
    ) -> dict[str, Any]:
        import torch
        from transformers import Qwen2VLImageProcessor

        from vlmprune.apps.bench.page import typeset_page

        patch, pages, longest = self.tower["patch_size"], self.pages or (typeset_page(),), prod(RAGGED[0][1])
        processor = Qwen2VLImageProcessor(patch_size=patch, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        token, made = (2 * patch) ** 2, []
        for page, size in zip(cycle(pages), sizes):
            bounds = {"shortest_edge": token, "longest_edge": max(token, self.area * prod(size) // longest)}
            made.append(processor(page, size=bounds, return_tensors="pt"))
        return {name: torch.cat([x[name] for x in made]) for name in ("pixel_values", "image_grid_thw")}

    def _image_ids(self, tokens: int) -> list[int]:
        return [MARKER_ID, *[IMAGE_ID] * tokens, MARKER_ID]

    def request_of(self, model: Any, rows: Sequence[Row]) -> dict[str, Any]:
        inputs = super().request_of(model, rows)
        return {**inputs, "mm_token_type_ids": (inputs["input_ids"] == IMAGE_ID).long()}


_LLAVA = Shape(
    "Llava",
    "llama",
    32,
    4096,
    11008,
    32,
    32,
    32064,
    {**CLIP, "num_attention_heads": 16, "num_hidden_layers": 24},
)
_ONEVISION_TOWER = {**SIGLIP, "num_attention_heads": 16, "num_hidden_layers": 26, "vision_use_head": False}
_TRUE_SIZE = {
    "llava-1.5": _LLAVA,
    "llava-next": replace(_LLAVA, kind="LlavaNext"),
    "onevision": Shape(
        "LlavaOnevision", "qwen2", 28, 3584, 18944, 28, 4, 152128, _ONEVISION_TOWER, pictures=15
    ),
}
SHAPES = {f"{name}-7b": shape for name, shape in _TRUE_SIZE.items()} | {
    f"{name}-cpu": replace(
        shape.narrowed(CPU_WIDTH), vocabulary=CPU_VOCABULARY, tower=shape.tower | TOKEN_SIZED_TOWER
    )
    for name, shape in _TRUE_SIZE.items()
}
_QWEN3_VL = PageShape("Qwen3VL", "qwen3_vl_text", 36, 4096, 12288, 32, 8, 151936, QWEN_TOWER)
_QWEN3_5 = PageShape("Qwen3_5", "qwen3_5_text", 32, 4096, 12288, 16, 4, 248320, QWEN_TOWER)
# The encoder is narrowed as the decoder is, to an eighth.
_NARROW_TOWER = QWEN_TOWER | {"hidden_size": 144, "intermediate_size": 538, "num_heads": 2}
SHAPES |= {"qwen3-vl-8b": _QWEN3_VL, "qwen3.5-9b": _QWEN3_5} | {
    f"{name}-cpu": replace(shape.narrowed(CPU_WIDTH), vocabulary=CPU_VOCABULARY, tower=_NARROW_TOWER)
    for name, shape in (("qwen3-vl", _QWEN3_VL), ("qwen3.5", _QWEN3_5))
}


def shape_named(name: str, width: int | None, layers: int | None, pictures: int | None) -> Shape:
    if name not in SHAPES:
        raise OptionError(f"unknown shape {name!r}; {suggestion(name, SHAPES)}")
    shape = SHAPES[name] if width is None else SHAPES[name].narrowed(width)
    return replace(shape, layers=layers or shape.layers, pictures=pictures or shape.pictures)
