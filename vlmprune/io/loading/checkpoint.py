"""A model's files, on the Hub or in a folder."""

from __future__ import annotations

import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils import cached_file

from vlmprune.errors import InputError, OptionError, VLMPruneError, first_line
from vlmprune.io.answers import end_tokens
from vlmprune.io.chat import Part, Turn, chat_inputs
from vlmprune.io.load_options import AS_SHIPPED, LoadOptions
from vlmprune.io.loading.arguments import pretrained_arguments
from vlmprune.io.loading.devices import pick_dtype
from vlmprune.io.loading.original_llava import OriginalLlava
from vlmprune.models import Family, family_for
from vlmprune.plan.options import choice
from vlmprune.plan.plan import Plan, make_plan
from vlmprune.plan.saved import find_saved_plan

DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except VLMPruneError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise InputError(f"cannot load model {name!r}: {first_line(error)}") from None


@dataclass
class Checkpoint:
    """A model's config and processor. They are small, so a request is checked before any weights load."""

    name: str
    config: Any
    processor: Any
    family: type[Family]
    original: OriginalLlava | None = None
    options: LoadOptions = AS_SHIPPED

    @classmethod
    def open(
        cls, name: str, longest_edge: int | None = None, options: LoadOptions = AS_SHIPPED
    ) -> Checkpoint:
        name = os.path.expanduser(name)
        with reading(name):
            settings, _ = PreTrainedConfig.get_config_dict(name)
            original = OriginalLlava(name, settings) if "mm_vision_tower" in settings else None
            config = (
                original.config if original else AutoConfig.from_pretrained(name, trust_remote_code=False)
            )
            family = family_for(config.architectures or [type(config).__name__])
            processor = (
                original.processor()
                if original
                else AutoProcessor.from_pretrained(name, trust_remote_code=False)
            )
        processor.chat_template = getattr(processor, "chat_template", None) or family.chat_template
        if processor.chat_template is None:
            raise InputError(f"model {name!r} has no chat template to put a question in")
        if processor.tokenizer.pad_token is None:  # a batch needs one, and the mask hides it
            processor.tokenizer.pad_token = processor.tokenizer.eos_token
        if longest_edge is not None:
            family.set_longest_edge(processor, longest_edge)
        if options.max_pixels or options.min_pixels:
            family.set_pixel_bounds(processor, options.min_pixels, options.max_pixels)
        if options.max_pixels and longest_edge is not None:
            raise OptionError("give longest_edge or max_pixels, not both: each bounds an image's area")
        if options.bits and "quantization_config" in settings:  # transformers would ignore the option
            raise OptionError(f"model {name!r} is quantised already: leave out load_in_{options.bits}bit")
        return cls(name, config, processor, family, original, options)

    def settings(self) -> dict[str, Any]:
        """What shapes an answer beside the weights, as the files have it: a new transformers changes none."""
        found = {"chat_template": self.processor.chat_template}
        for name in SETTINGS_FILES:
            if path := cached_file(
                self.name,
                name,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            ):
                found[name] = json.loads(Path(path).read_bytes())
                found[name].pop("transformers_version", None)
        return found

    def generation_config(self) -> Any:
        try:
            return GenerationConfig.from_pretrained(self.name)
        except OSError:  # the model then derives one in the same way
            return GenerationConfig.from_model_config(self.config)

    @property
    def page_prompt(self) -> str | None:
        """If the model is a page reader: the prompt with which its model card converts a page."""
        return self.family.page_prompt_for(self.processor.tokenizer)

    def saved_plan(self) -> Plan | None:
        path = find_saved_plan(self.name)
        return None if path is None else make_plan(None, path, {})

    def check(self, plan: Plan) -> Plan:
        """The plan as this model would follow it."""
        return plan.fitted(self.family, self.config.text_config.num_hidden_layers, self.config)

    def dtype_for(self, name: str, device: torch.device) -> torch.dtype:
        dtype = pick_dtype(name, device, self.config.dtype or self.config.text_config.dtype)
        return (
            torch.float32
            if name == "auto" and dtype == torch.float16 and self.family.overflows_float16
            else dtype
        )

    def load(self, device: torch.device, dtype: torch.dtype, device_map: str | None = None) -> Any:
        """With a `device_map`, accelerate spreads the model over GPUs, then memory, then disk."""
        settings = pretrained_arguments(self.options, self.family, device, dtype)
        settings["output_loading_info"] = True
        if device_map is not None:
            settings["device_map"] = choice("device_map", device_map, *DEVICE_MAPS)
            settings["offload_folder"] = tempfile.mkdtemp(prefix="vlmprune-offload-")
        with reading(self.name):
            if self.original is None:
                model, loaded = AutoModelForImageTextToText.from_pretrained(self.name, **settings)
            else:
                model, loaded = self.original.load(settings)
        if device_map is not None:
            weakref.finalize(model, rmtree, settings["offload_folder"], ignore_errors=True)
        if missing := sorted(loaded["missing_keys"]):
            raise InputError(f"model {self.name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
        _use_a_plain_cache(model.generation_config)
        if ends := end_tokens(self.processor.tokenizer, model.generation_config):
            model.generation_config.eos_token_id = ends if len(ends) > 1 else ends[0]
        if backend := self.options.attn_implementation:
            # Stored answers and features are keyed by the config's JSON, which would leave the backend out.
            model.config.attn_implementation = backend
        return model

    def inputs(self, visuals: Sequence[Part], question: str) -> Any:
        return chat_inputs(self.processor, self.config, [(Turn("user", (*visuals, question)),)])


def _use_a_plain_cache(settings: Any) -> None:
    """Checkpoints ship with what was left from training or compiling, such as use_cache=False."""
    if settings.use_cache is False:
        settings.use_cache = True
    if settings.cache_implementation not in (None, "dynamic", "hybrid"):  # hybrid means unset
        settings.cache_implementation = settings.cache_config = None
    settings.prompt_lookup_num_tokens = None  # it takes no batch, and changes no greedy answer
    if (settings.num_return_sequences or 1) > 1:
        settings.num_return_sequences = 1
