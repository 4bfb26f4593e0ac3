"""Checkpoints of the original `llava` package, read into transformers' own classes without it."""

from ast import literal_eval
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer, BatchFeature, CLIPVisionConfig, CLIPVisionModel

from vlmprune.errors import UnsupportedError
from vlmprune.io.chat import VICUNA_SYSTEM
from vlmprune.models.anyres import anyres_grid

MARK = "<image>"
TOWER = "model.vision_tower."
KEYS = {
    r"^model\.vision_tower\.vision_tower\.(?:vision_model\.)?": TOWER,
    r"^model\.mm_projector\.0\.": "model.multi_modal_projector.linear_1.",
    r"^model\.mm_projector\.2\.": "model.multi_modal_projector.linear_2.",
    r"^model\.embed_tokens\.": "model.language_model.embed_tokens.",
    r"^model\.layers\.": "model.language_model.layers.",
    r"^model\.norm\.": "model.language_model.norm.",
}
DECODERS = {"LlavaLlamaForCausalLM": "llama", "LlavaMistralForCausalLM": "mistral"}
# The models were trained on exactly this.


class OriginalLlava:
    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name, self.tower = name, settings["mm_vision_tower"]
        self.aspect = settings.get("image_aspect_ratio")
        architecture = (settings.get("architectures") or ["LlavaLlamaForCausalLM"])[0]
        unsupported = {
            f"the class {architecture}": architecture not in DECODERS,
            "a projector other than mlp2x_gelu": settings.get("mm_projector_type") != "mlp2x_gelu",
            "mm_use_im_start_end": settings.get("mm_use_im_start_end"),
            "tiles that are not merged by spatial_unpad": (self.aspect == "anyres")
            != (settings.get("mm_patch_merge_type", "flat") == "spatial_unpad"),
        }
        if cause := next((cause for cause, applies in unsupported.items() if applies), None):
            raise UnsupportedError(
                f"{name} is a checkpoint of the llava package with {cause}, which is not supported"
            )

        own = ("architectures", "model_type", "_name_or_path", "_commit_hash")
        text = {key: value for key, value in settings.items() if key not in own and not key.startswith("mm_")}
        common = {
            "text_config": {**text, "model_type": DECODERS[architecture]},
            "vision_config": CLIPVisionConfig.from_pretrained(self.tower),
            "image_token_id": settings["vocab_size"],  # no word has it
            "vision_feature_layer": settings["mm_vision_select_layer"],
            "vision_feature_select_strategy": "full"
            if settings.get("mm_vision_select_feature") == "cls_patch"
            else "default",
            "tie_word_embeddings": settings.get("tie_word_embeddings", False),
        }
        if self.aspect == "anyres":
            given = settings["image_grid_pinpoints"]
            pinpoints = [list(x)[::-1] for x in (literal_eval(given) if isinstance(given, str) else given)]
            self.config = transformers.LlavaNextConfig(**common, image_grid_pinpoints=pinpoints)
        else:
            self.config = transformers.LlavaConfig(**common)
        self.config.architectures = [type(self.config).__name__.replace("Config", "ForConditionalGeneration")]

    def processor(self) -> "OriginalProcessor":
        tokenizer = AutoTokenizer.from_pretrained(
            self.name, config=self.config.text_config, trust_remote_code=False
        )
        if "<|im_start|>" in tokenizer.get_vocab():
            raise UnsupportedError(f"{self.name} uses a ChatML prompt: load its llava-hf conversion instead")
        # Pillow's resizing, as in the package; torchvision's rounds differently.
        if self.aspect == "anyres":
            pinpoints = self.config.image_grid_pinpoints
            images = transformers.LlavaNextImageProcessorPil.from_pretrained(
                self.tower, image_grid_pinpoints=pinpoints
            )
        else:
            images = transformers.LlavaImageProcessorPil.from_pretrained(
                self.tower, do_pad=self.aspect == "pad"
            )
        return OriginalProcessor(self.config, tokenizer, images)

    def load(self, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        kind = getattr(transformers, self.config.architectures[0])
        model, loaded = kind.from_pretrained(self.name, config=self.config, key_mapping=KEYS, **settings)
        embeddings = model.get_input_embeddings()
        if any(key.startswith(TOWER) for key in loaded["missing_keys"]):  # LLaVA-1.5 only names its CLIP
            shared = {name: settings[name] for name in ("dtype", "attn_implementation") if name in settings}
            tower, found = CLIPVisionModel.from_pretrained(self.tower, **shared, output_loading_info=True)
            model.model.vision_tower = tower.to("cpu" if model.device.type == "meta" else model.device)
            others = [key for key in loaded["missing_keys"] if not key.startswith(TOWER)]
            loaded["missing_keys"] = [*others, *found["missing_keys"]]
        embeddings.register_forward_pre_hook(partial(_without_image_ids, self.config.image_token_id))
        return model, loaded


def _without_image_ids(image_id: int, embeddings: Any, args: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    """Features replace these embeddings anyway, and a longer table would add a word to generate."""
    return (args[0].masked_fill(args[0] == image_id, 0),)


class OriginalProcessor:
    """The package's prompts, and its way of tokenizing the text between images piece by piece."""

    image_token = MARK

    def __init__(self, config: Any, tokenizer: Any, image_processor: Any) -> None:
        self.config, self.tokenizer, self.image_processor = config, tokenizer, image_processor
        self.image_token_id, self.decode = config.image_token_id, tokenizer.decode
        self.chat_template = "mistral_instruct" if config.text_config.model_type == "mistral" else "vicuna_v1"

    def apply_chat_template(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool) -> str:
        turns = [
            (x["role"], "".join(part.get("text", f"{MARK}\n") for part in x["content"])) for x in messages
        ]
        if self.chat_template == "mistral_instruct":
            return "".join(
                f" {text} </s>" if role == "assistant" else f"[INST] {text} [/INST]" for role, text in turns
            )
        system = next((text for role, text in turns if role == "system"), VICUNA_SYSTEM)
        said = [
            f"ASSISTANT: {text}</s>" if role == "assistant" else f"USER: {text} "
            for role, text in turns
            if role != "system"
        ]
        return f"{system} {''.join(said)}{'ASSISTANT:' if add_generation_prompt else ''}"

    def __call__(self, text: Sequence[str], images: Sequence[Sequence[Any]] = (), **_: Any) -> BatchFeature:
        flat = [image for row in images for image in row]
        pixels = self.image_processor(flat, return_tensors="pt") if flat else {}
        lengths = iter([self._tokens(image.height, image.width) for image in flat])
        rows = []
        for prompt in text:
            first, *later = (self.tokenizer(piece).input_ids for piece in prompt.split(MARK))
            skip = int(first[:1] == [self.tokenizer.bos_token_id])
            rows.append(
                first + [x for piece in later for x in [self.image_token_id] * next(lengths) + piece[skip:]]
            )
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        ids = pad([torch.tensor(row) for row in rows], padding_value=self.tokenizer.pad_token_id or 0)
        mask = pad([torch.ones(len(row), dtype=torch.long) for row in rows])
        return BatchFeature({"input_ids": ids, "attention_mask": mask, **pixels})

    def _tokens(self, height: int, width: int) -> int:
        vision, pinpoints = self.config.vision_config, getattr(self.config, "image_grid_pinpoints", None)
        side = vision.image_size // vision.patch_size
        grid = anyres_grid((height, width), pinpoints, vision.image_size, side).tokens if pinpoints else 0
        return int(side**2 + (self.config.vision_feature_select_strategy == "full") + grid)
