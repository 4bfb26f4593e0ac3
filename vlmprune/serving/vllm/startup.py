"""Fitting vLLM's model config to a plan. The config then carries the plan to every process."""

from typing import Any

from vllm.config.multimodal import VideoDummyOptions
from vllm.logger import init_logger

from vlmprune.plan.plan import Plan, plan_for_call
from vlmprune.serving.vllm.encoder import weightless_family
from vlmprune.serving.vllm.plans import served, servers_plan
from vlmprune.serving.vllm.support import KEY, check_model

POSITION_LIMIT = "vlmprune_position_limit"
logger = init_logger("vllm.vlmprune")  # vLLM shows only the loggers under its own


def configure(config: Any) -> None:
    """`config` is vLLM's ModelConfig."""
    check_model(config)
    own, text, media = config.hf_config, config.hf_text_config, config.multimodal_config
    asked, family = servers_plan(getattr(own, KEY), config.model), weightless_family(config)
    plan = served(asked, family)
    setattr(own, KEY, {name: x for name, x in asked.to_config().items() if name != "version"})
    # An answer goes on from the unpruned prompt's end, so the table of rotations must be that much longer.
    setattr(own, POSITION_LIMIT, limit := max(text.max_position_embeddings, config.max_model_len))
    if not family.spatial_positions:
        text.max_position_embeddings = limit + config.max_model_len
    if family.video_inputs:
        media.limit_per_prompt["video"] = VideoDummyOptions(count=0)
    if plan.encoder is not None:
        media.mm_device_do_normalize = False  # vision methods read normalised pixels
    notes = asked.fitted(type(family), text.num_hidden_layers).caveats(family)
    notes += ["Video is refused"] if family.video_inputs else []
    logger.info("vlmprune serves %s under %s.%s", config.model, plan, "".join(f" {x}." for x in notes))


def stored_plan(config: Any) -> Plan:
    """The server's, as it was asked for."""
    return plan_for_call(getattr(config.hf_config, KEY))
