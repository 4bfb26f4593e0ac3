"""The functions that users call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from vlmprune.engine import hooks
from vlmprune.engine.cache import PrunedCache
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.masks import mask_format
from vlmprune.engine.reports import report_log
from vlmprune.errors import InputError, UnsupportedError, VLMPruneError
from vlmprune.models import family_of
from vlmprune.plan import ConfigPath, MethodSpec, make_plan
from vlmprune.report import Report

Model = TypeVar("Model", bound=nn.Module)


def prune(
    model: Model,
    method: MethodSpec | None = None,
    *,
    config: ConfigPath | None = None,
    processor: Any = None,
    **options: Any,
) -> Model:
    """Make `model` follow a plan from now on, in place, and return it. A second call replaces the plan.

    `method` is a name, names joined by `+`, a method object or a list of them; `config` is a YAML file
    to use instead. Each other keyword goes to the method that has that option. If anything is refused,
    the model is left as it was.
    """
    plan = make_plan(method, config, options)
    family = family_of(_checked(model))(model, processor)
    decoder: Any = model.get_submodule(family.decoder_path)
    plan.check_depth(len(decoder.layers))
    mask_format(decoder.config._attn_implementation)
    hooks.set_plan(model, plan, family)
    return model


def unprune(model: Model) -> Model:
    """Make `model` stock again, and return it. Requests that are running finish under their plan."""
    hooks.clear_plan(_checked(model))
    return model


@contextmanager
def pruned(model: Model, method: MethodSpec | None = None, **arguments: Any) -> Iterator[Model]:
    """`prune` for the length of a `with` block; the plan before it, or none, then returns."""
    before = hooks.current_plan(_checked(model))
    prune(model, method, **arguments)
    try:
        yield model
    finally:
        if before is None:
            hooks.clear_plan(model)
        else:
            hooks.set_plan(model, *before)


def last_report(model: nn.Module) -> Report:
    """What this thread's last pruned request did, or the model's last if this thread made none."""
    report = report_log(_checked(model)).last()
    if report is None:
        raise VLMPruneError("there is no report yet: call prune(model, ...), and then run the model")
    return report


def image_prefix(model: nn.Module, **inputs: Any) -> PrunedCache:
    """The cache of a prompt up to the end of its last image, compressed without seeing what follows.

    `inputs` is the processor's output for one prompt. Give each question a `fork()` of the result.
    """
    current = hooks.current_plan(_checked(model))
    if current is None:
        raise VLMPruneError("image_prefix needs a plan: call prune(model, ...) first")
    family = current[1]
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or len(ids) != 1:
        raise InputError("image_prefix takes the processor's output for one prompt, with its input_ids")
    images = family.locate(ids[0].tolist(), 0, family.tile_tokens(inputs))
    if not images:
        raise InputError("this prompt holds no image to make a prefix of")
    end = images[-1].end
    inputs.update(input_ids=ids[:, :end], attention_mask=None if mask is None else mask[:, :end])
    with torch.no_grad():
        cache: PrunedCache = model(**inputs, use_cache=True, logits_to_keep=1, return_dict=True)[
            CACHE_KEYWORD
        ]
    return cache


def _checked(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise UnsupportedError(f"expected a model, not a {type(model).__name__}; a pipeline's is its .model")
    return model
