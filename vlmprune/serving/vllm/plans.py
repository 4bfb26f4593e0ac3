"""From what a server or a request asks for to a plan that can be served."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vlmprune.errors import OptionError
from vlmprune.methods import EVS, TokenMethod
from vlmprune.models import Family
from vlmprune.models.idefics3 import Idefics3
from vlmprune.plan.plan import Plan, make_plan, plan_for_call
from vlmprune.serving.vllm.support import OTHER_ROUTE

INSTEAD = f"use auto, divprune, novel, visionzip or ink, or else {OTHER_ROUTE}"


def servers_plan(given: object, model: str) -> Plan:
    """With no method or config named, it is the plan that was saved with the `model`."""
    if isinstance(given, Mapping) and not {"method", "config"} & set(given):
        given = {**given, "config": model}
    return plan_for_call(given)


def requests_plan(given: object, servers: Plan) -> Plan:
    """With no method named, its options are laid over the server's plan."""
    options: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"method": given}
    if "config" in options:
        raise OptionError("a request's plan cannot name a config, which is a file of the server's")
    if options == {"method": "none"}:
        return Plan()
    return make_plan(options.pop("method", servers.methods), None, options)


def served(plan: Plan, family: Family) -> Plan:
    """The plan as it runs: the same one on transformers gives the same tokens."""
    layers = family.config.get_text_config().num_hidden_layers
    plan = plan.fitted(type(family), layers, needs_counts=True)
    if plan.vision is not None and plan.vision.retiles:
        raise OptionError(
            "resolution=auto is not served in vLLM: leave it out, and give the processor a size"
        )
    if plan.exact is not None:
        raise OptionError(f"exact drafts in our own decode step, which vLLM does not run: {INSTEAD}")
    if plan.cache is not None:
        raise OptionError(
            f"{plan.cache.name} rearranges the cache, and vLLM's holds blocks of its own: {INSTEAD}"
        )
    if (method := plan.tokens) is None:
        return plan
    if why := _misfit(method, layers):
        raise OptionError(f"{method.name} {why}: {INSTEAD}")
    has_markers = isinstance(family, Idefics3)
    if has_markers and method.per == "image":
        raise OptionError("markers part this model's tiles, so vLLM needs a count for each: use per=tile")
    fitted = method.with_options({"per": method.per or ("tile" if has_markers else "image")})
    return replace(plan, tokens=fitted)


def _misfit(method: TokenMethod, layers: int) -> str | None:
    if method.cuts(layers) != (0,) or not {"keys", "attention"}.isdisjoint(method.needs):
        return "cuts within the decoder, and in vLLM tokens can only go before it"
    if method.reads_question is None:
        return "does not say reads_question = False, and vLLM prunes each image without its prompt"
    if method.reads_question:
        return "reads the question, and vLLM prunes each image without its prompt"
    if method.follows_print:
        return "with keep=auto has no fixed count, which is what vLLM is given for each image"
    if isinstance(method, EVS):
        return "compares frames, and vLLM prunes each image alone"
    if type(method).spared is not TokenMethod.spared:
        return "spares tokens beyond its count, which vLLM must know before the encoder runs"
    return None
