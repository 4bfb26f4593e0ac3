"""Well-known models with random weights, at their true size or scaled to a CPU, and requests for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from vlmprune.errors import OptionError, suggestion
from vlmprune.io.load_options import AS_SHIPPED, LoadOptions

if TYPE_CHECKING:  # `vlmprune --help` lists the shapes, and must not wait for it
    import torch

IMAGE_ID, FIRST_WORD, WORDS = 1, 3, 44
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

    def config(self) -> Any:
        import transformers

        text = {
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
        kind = getattr(transformers, f"{self.kind}Config")
        return kind(text_config=text, vision_config={"patch_size": 14, **self.tower}, image_token_id=IMAGE_ID)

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

    def request_of(self, model: Any, rows: Sequence[Row]) -> dict[str, Any]:
        """Ragged rows, padded on the left: each one's images, with half of its words on either side."""
        import torch
        from torch.nn.utils.rnn import pad_sequence

        from vlmprune.models import family_of

        counts = [max(1, round(share * self.pictures)) for share, _, _ in rows]
        sizes = [size for (_, size, _), count in zip(rows, counts, strict=True) for _ in range(count)]
        generator, edge = torch.Generator().manual_seed(0), self.tower["image_size"]
        inputs: dict[str, Any] = {"pixel_values": torch.empty(len(sizes))}
        tiles: tuple[int, ...] = ()
        if self.kind != "Llava":
            inputs["image_sizes"], tiles = torch.tensor(sizes), (5,)
        if self.kind == "LlavaOnevision":
            inputs["batch_num_images"], tiles = torch.tensor(counts), (5 if 1 in counts else 1,)
        inputs["pixel_values"] = torch.randn(len(sizes), *tiles, 3, edge, edge, generator=generator).to(
            model.dtype
        )
        tokens = iter(family_of(model)(model).entry_tokens("image", inputs))
        ids = []
        for (_, _, words), count in zip(rows, counts, strict=True):
            before, after = torch.randint(
                FIRST_WORD, self.vocabulary, (words,), generator=generator
            ).tensor_split(2)
            ids.append(
                torch.cat([before, torch.full((sum(next(tokens) for _ in range(count)),), IMAGE_ID), after])
            )
        inputs["input_ids"] = pad_sequence(ids, batch_first=True, padding_side="left")
        inputs["attention_mask"] = (inputs["input_ids"] > 0).long()
        return {name: tensor.to(model.device) for name, tensor in inputs.items()}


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


def shape_named(name: str, width: int | None, layers: int | None, pictures: int | None) -> Shape:
    if name not in SHAPES:
        raise OptionError(f"unknown shape {name!r}; {suggestion(name, SHAPES)}")
    shape = SHAPES[name] if width is None else SHAPES[name].narrowed(width)
    return replace(shape, layers=layers or shape.layers, pictures=pictures or shape.pictures)
