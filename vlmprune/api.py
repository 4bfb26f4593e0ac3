"""The functions that users call."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import nn

from vlmprune.engine.attention.formats import mask_format
from vlmprune.engine.attention.scores import Attention
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.hf.attach import clear_plan, current_plan, set_plan
from vlmprune.engine.hf.embeddings import identify_tokens
from vlmprune.engine.hf.hooks import LOCK
from vlmprune.engine.hf.saving import Saving
from vlmprune.engine.hf.scope import setting
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.kv.workspace import Workspace
from vlmprune.engine.passes import OBSERVER
from vlmprune.engine.reporting.log import report_log
from vlmprune.errors import InputError, UnsupportedError, VLMPruneError
from vlmprune.models import Family, family_of
from vlmprune.models.decoders import check_decoder
from vlmprune.models.layers import describe_layers
from vlmprune.plan.cuts import place_cuts
from vlmprune.plan.plan import ConfigPath, MethodSpec, Plan, make_plan
from vlmprune.report import Report

Model = TypeVar("Model", bound=nn.Module)
BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "mm_token_type_ids")


def prune(
    model: Model,
    method: MethodSpec | None = None,
    *,
    config: ConfigPath | None = None,
    processor: Any = None,
    **options: Any,
) -> Model:
    """Make `model` follow a plan from now on, in place, and return it. A second call replaces the plan.

    `method` is a name, names joined by `+`, a method object or a list of them; `config` is a YAML file to
    use instead, or a folder or Hub id that holds a saved plan. Each other keyword goes to the method that
    has that option. If anything is refused, the model is left as it was.
    """
    plan = make_plan(method, config, options)
    inner = _inner(model)
    family = family_of(inner)(inner, processor)
    decoder = family.decoder
    check_decoder(decoder)
    plan = plan.fitted(type(family), len(decoder.layers), family.config)
    place_cuts(plan.tokens, describe_layers(decoder))
    mask_format(decoder.config._attn_implementation)
    _set(model, plan, family)
    return model


def unprune(model: Model) -> Model:
    """Make `model` stock again, and return it. Requests that are running finish under their plan."""
    _clear(model)
    Workspace.release(model)
    return model


@contextmanager
def pruned(model: Model, method: MethodSpec | None = None, **arguments: Any) -> Iterator[Model]:
    """`prune` for the length of a `with` block; the plan before it, or none, then returns."""
    before = current_plan(_inner(model))
    prune(model, method, **arguments)
    try:
        yield model
    finally:
        if before is None:
            _clear(model)
        else:
            _set(model, *before)


def last_report(model: nn.Module) -> Report:
    """What this thread's last pruned request did, or the model's last if this thread made none."""
    report = report_log(_inner(model)).last()
    if report is None:
        raise VLMPruneError("there is no report yet: call prune(model, ...), and then run the model")
    return report


def image_prefix(model: nn.Module, **inputs: Any) -> PrunedCache:
    """The cache of a prompt up to the end of its last image, compressed without seeing what follows.

    `inputs` is the processor's output for one prompt. Give each question a `fork()` of the result.
    """
    current = current_plan(_inner(model))
    if current is None:
        raise VLMPruneError("image_prefix needs a plan: call prune(model, ...) first")
    family = current[1]
    identified = identify_tokens(family, inputs)
    ids = identified.get("input_ids")
    if ids is None or len(ids) != 1:
        raise InputError("image_prefix takes the processor's output for one prompt, with its input_ids")
    if not (end := family.prefix_length(identified)):
        raise InputError("this prompt holds no image to make a prefix of")
    inputs.update({name: inputs[name][:, :end] for name in BY_TOKEN if inputs.get(name) is not None})
    if "logits_to_keep" in signature(family.model.forward).parameters:
        inputs["logits_to_keep"] = 1
    with torch.no_grad():
        cache: PrunedCache = model(**inputs, use_cache=True, return_dict=True)[CACHE_KEYWORD]
    return cache


def observing(observer: Callable[[Attention], None]) -> AbstractContextManager[None]:
    """Within this block, `observer` is shown the attention of each layer in each pruned forward."""
    return setting(OBSERVER, observer)


def _set(model: nn.Module, plan: Plan, family: Family) -> None:
    with LOCK:
        set_plan(plan, family)
        for module in _nested(model):
            if hasattr(type(module), "save_pretrained") and Saving.on(module) is None:
                Saving(module, plan_of)


def _clear(model: nn.Module) -> None:
    with LOCK:
        clear_plan(_inner(model))
        for saving in filter(None, map(Saving.on, _nested(model))):
            saving.remove()


def plan_of(model: nn.Module) -> Plan | None:
    current = current_plan(_inner(model))
    return None if current is None else current[0]


def _inner(model: Any) -> nn.Module:
    return _nested(model)[-1]


def _nested(model: Any) -> list[nn.Module]:
    """Any wrappers of PEFT, torch.compile or DistributedDataParallel, and then the transformers model."""
    if not isinstance(model, nn.Module):
        raise UnsupportedError(f"expected a model, not a {type(model).__name__}; a pipeline's is its .model")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return [model, *_nested(model.module)]
    if "_orig_mod" in model._modules:
        return [model, *_nested(model._orig_mod)]
    get_base_model = getattr(type(model), "get_base_model", None)
    return [model] if get_base_model is None else [model, *_nested(get_base_model(model))]
