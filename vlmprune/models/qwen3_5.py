"""Qwen3.5 and the Qwen3-VL with experts. Their images are Qwen3-VL's, and only their decoders differ."""

from vlmprune.models.qwen_vl import Qwen3VL


class Qwen35(Qwen3VL):
    """Qwen3.5, both dense and with a mixture of experts, and later models that use its classes.

    Images are treated as in Qwen3-VL. Three of every four decoder layers keep a recurrent state instead of
    keys, which has these effects:

    - A token method removes tokens from those layers too. What a cache method evicts stays in their states.
    - A method that scores by attention reads the nearest layer that has attention, and cannot cut before that
      layer has run. FastV with `k=3` therefore cuts before layer 4, and the report says so.
    - Budgets and schedules count only the layers with keys, but the report's bytes include the states.
    - `crop` is refused unless the cache was recording its past, as it does for drafts. Use `fork()` at the
      point that you want to return to.
    - With a prediction, the rows of a batch advance together.

    `auto` chooses `pixelprune+novel`. Videos are supported, with video tokens.
    """

    name = "qwen3_5"
    model_classes = ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")


class Qwen3VLMoe(Qwen3VL):
    """Qwen3-VL with a mixture of experts.

    It is treated as Qwen3-VL is. `output_router_logits` is refused when the plan drops tokens.

    `auto` chooses `pixelprune+novel`. Videos are supported, with video tokens.
    """

    name = "qwen3_vl_moe"
    model_classes = ("Qwen3VLMoeForConditionalGeneration",)
