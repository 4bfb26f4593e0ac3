"""transformers' model without its decoder. It says where tokens lie, and encodes where a plan acts there.

vLLM's own encoders fuse and shard their attention, so a vision method can neither act in them nor read them.
"""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import vision_utils
from transformers.utils import logging

from vlmprune.devices import upload
from vlmprune.errors import UnsupportedError
from vlmprune.models import Family, family_of
from vlmprune.models.base import IMAGE


def weightless_family(config: Any) -> Family:
    """`config` is vLLM's ModelConfig."""
    kind, own = _class_and_config(config)
    with torch.device("meta"):
        return _family(kind(own), config)


def loaded_family(config: Any, device: torch.device) -> Family:
    kind, own = _class_and_config(config)
    source = {"revision": config.revision, "token": config.hf_token, "dtype": config.dtype}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it would list the decoder's layers as unexpected
    try:
        with torch.device("cpu"):
            model, found = kind.from_pretrained(config.model, config=own, output_loading_info=True, **source)
    finally:
        logging.set_verbosity(verbosity)
    family = _family(model, config)
    # vLLM loads the decoder, and says if anything of that is wrong.
    unread = [*found["missing_keys"], *found["unexpected_keys"]]
    if wrong := sorted(x for x in unread if not x.startswith((family.decoder_path, "lm_head", "mtp"))):
        raise UnsupportedError(
            f"this plan needs the image encoder's plain weights, and cannot load {wrong[0]}: "
            "use a checkpoint whose encoder is not quantised, or divprune or novel"
        )
    model.lm_head = family.decoder.embed_tokens = torch.nn.Identity()
    model.to(device)
    return family


def grid_arguments(family: Family, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that Qwen's encoders derive from `image_grid_thw` and need beside the pixels.

    vLLM keeps the grid on the CPU, where the encoder would leave these too. Moving the grid to the GPU
    would also work, but every layer would then synchronise to read its attention lengths back.
    """
    if (grid := inputs.get("image_grid_thw")) is None:
        return {}
    tower: Any = family.tower(IMAGE).module
    merge, on_host = tower.spatial_merge_size, {}
    found = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
    if hasattr(tower, "window_size"):
        found["window_index"], on_host["cu_window_seqlens"] = vision_utils.get_vision_window_index(
            grid, merge, tower.window_size, tower.patch_size
        )
    else:
        interpolation = tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners
        found["interp_indices"], found["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(grid, *interpolation, merge)
        )
    return on_host | {name: upload(x, inputs["pixel_values"].device) for name, x in found.items()}


def _class_and_config(config: Any) -> tuple[Any, Any]:
    kind, values = getattr(transformers, config.architecture), config.hf_config.to_dict()
    values.pop("quantization_config", None)
    values["text_config"]["num_hidden_layers"] = 0
    values["text_config"].pop("layer_types", None)
    return kind, kind.config_class.from_dict(values)


def _family(model: Any, config: Any) -> Family:
    model.config.text_config.num_hidden_layers = config.hf_text_config.num_hidden_layers
    return family_of(model)(model.eval())
