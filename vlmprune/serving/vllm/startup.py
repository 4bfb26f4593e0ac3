"""Fitting vLLM's model config to a plan. The config then carries the plan to every process."""

from typing import Any

from vllm.config.multimodal import VideoDummyOptions
from vllm.logger import init_logger

from vlmprune.plan.plan import Plan, plan_for_call
from vlmprune.serving.vllm.encoder import weightless_family
from vlmprune.serving.vllm.plans import served, servers_plan
from vlmprune.serving.vllm.support import KEY, check_model

# Attributes of the config: the positions that a prompt may span, and those that the rotary table holds.
POSITION_LIMIT, ROTARY_ROWS = "vlmprune_position_limit", "vlmprune_rotary_rows"
logger = init_logger("vllm.vlmprune")  # vLLM shows only the loggers under its own


def configure(config: Any) -> None:
    """`config` is vLLM's ModelConfig."""
    check_model(config)
    own, text, media = config.hf_config, config.hf_text_config, config.multimodal_config
    asked, family = servers_plan(getattr(own, KEY), config.model), weightless_family(config)
    plan = served(asked, family)
    setattr(own, KEY, {name: x for name, x in asked.to_config().items() if name != "version"})
    setattr(own, POSITION_LIMIT, rows := max(_trained_positions(text), config.max_model_len))
    # An answer continues from the unpruned prompt's end, so its positions can pass `max_model_len`. With
    # plain RoPE they do so by every pruned token, and the table is lengthened. With M-RoPE an image spans
    # only as many positions as its longer side, so the large table stays as it is, and `Offsets` clamps.
    if not family.spatial_positions:
        rows = text.max_position_embeddings = rows + config.max_model_len
    setattr(own, ROTARY_ROWS, rows)
    if family.video_inputs:
        media.limit_per_prompt["video"] = VideoDummyOptions(count=0)
    if plan.encoder is not None:
        media.mm_device_do_normalize = False  # vision methods read normalised pixels
    notes = asked.fitted(type(family), text.num_hidden_layers).caveats(family)
    notes += ["Video is refused"] if family.video_inputs else []
    logger.info("vlmprune serves %s under %s.%s", config.model, plan, "".join(f" {x}." for x in notes))


def _trained_positions(text: Any) -> int:
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":
        return int(rope["original_max_position_embeddings"] * rope["factor"])
    return int(text.max_position_embeddings)


def stored_plan(config: Any) -> Plan:
    """The server's, as it was asked for."""
    return plan_for_call(getattr(config.hf_config, KEY))
