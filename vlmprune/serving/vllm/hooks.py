"""Every private part of vLLM that pruning leans on. `support.py` has the versions that have them.

The rest of the plug-in is imported where it is used, so that a server with no plan does not wait for it.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, wraps
from typing import Any

import torch
import vllm
from vllm.config import ModelConfig, VllmConfig

from vlmprune.errors import OptionError, VLMPruneError
from vlmprune.serving.vllm.support import (
    CLASSES,
    KEY,
    OLDEST_WITH_DRAFTS,
    check_engine,
    check_version,
    is_supported,
)

PREFIX = "VLMPrune"  # of our subclasses' names. With no plan, vLLM never meets them
DUMMY = object()  # takes the place of a request's plan for the images that vLLM profiles memory with


@cache
def install() -> None:
    _after_init(ModelConfig, _fit_model)
    _after_init(VllmConfig, _fit_engine)
    if not is_supported(vllm.__version__):
        return
    if is_supported(vllm.__version__, OLDEST_WITH_DRAFTS):
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method(KEY, f"{__package__}.draft_config.PredictionConfig")
    from vllm.multimodal.processing import BaseMultiModalProcessor

    for name in CLASSES:
        vllm.ModelRegistry.register_model(PREFIX + name, f"{__name__}:{PREFIX}{name}")
    stock = BaseMultiModalProcessor.apply

    @wraps(stock)
    def apply(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if KEY in inputs.hf_processor_mm_kwargs:  # vLLM would drop it, and answer as stock
            raise OptionError("a request can bring a plan only to a server that has one in --hf-overrides")
        return stock(self, inputs, *args, **kwargs)

    BaseMultiModalProcessor.apply = apply


def _after_init(kind: Any, then: Callable[[Any], None]) -> None:
    stock = kind.__post_init__

    @wraps(stock)
    def post_init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        then(self)

    kind.__post_init__ = post_init


def _has_plan(config: Any) -> bool:
    return getattr(getattr(config, "hf_config", None), KEY, None) is not None


def _fit_model(config: Any) -> None:
    if KEY in (getattr(config.multimodal_config, "mm_processor_kwargs", None) or ()):
        raise OptionError("a server's plan goes in --hf-overrides, not in --mm-processor-kwargs")
    if not _has_plan(config):
        return
    check_version(vllm.__version__)
    from vlmprune.serving.vllm.startup import configure

    configure(config)
    config.hf_config.architectures = [PREFIX + config.architecture]
    if not config.uses_mrope:  # the runner then asks the model for positions; the decoder keeps plain RoPE
        config.hf_config.mrope_section = [1, 1, 1]


def _fit_engine(config: Any) -> None:
    if _has_plan(config.model_config):
        check_engine(config)


def __getattr__(name: str) -> type:
    if name.removeprefix(PREFIX) not in CLASSES:
        raise AttributeError(name)
    return _model_class(name)


@cache
def _model_class(name: str) -> type:
    from vlmprune.serving.vllm.model import PrunedModel
    from vlmprune.serving.vllm.prompts import Prompts

    stock = vllm.ModelRegistry.models[name.removeprefix(PREFIX)].load_model_cls()
    factory = stock._processor_factory

    def processor(info: Any, dummy_inputs: Any) -> Any:
        kind = type(factory.processor(info, dummy_inputs))
        made = type(PREFIX + kind.__name__, (_Processor, kind), {})(info, dummy_inputs)
        made.prompts = Prompts(info.ctx.model_config)
        return made

    members = {"_processor_factory": replace(factory, processor=processor), "__module__": __name__}
    return type(name, (PrunedModel, stock), members)


@dataclass(frozen=True)
class _Slots:
    """A prompt update's `is_embed`. It is cached with the image, so it also holds the image's `gap`."""

    token: int
    gap: int

    def __call__(self, ids: list[int]) -> Any:
        return torch.tensor(ids) == self.token


class _Processor:
    """Goes before one of vLLM's processor classes."""

    prompts: Any
    plan: Any
    is_dummy: bool
    hashes: dict[str, list[str]]

    def _stock(self) -> Any:
        return super()

    def apply(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        settings, own = dict(inputs.hf_processor_mm_kwargs), copy(self)  # a copy for each request's plan
        given = settings.pop(KEY, None)
        own.is_dummy, own.hashes = given is DUMMY, {}
        own.plan = self.prompts.plan_for("none" if own.is_dummy else given)
        try:
            return own._stock().apply(replace(inputs, hf_processor_mm_kwargs=settings), *args, **kwargs)
        except VLMPruneError:
            # The cache now takes it that the engine has these images, and would not send them again.
            for key in own.hashes.get("image", ()) if inputs.cache is not None else ():
                inputs.cache.invalidate(key)
            raise

    def get_dummy_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """A dummy image keeps all its tokens, so that the encoder cache is sized for the worst case."""
        inputs = self._stock().get_dummy_inputs(*args, **kwargs)
        return replace(inputs, hf_processor_mm_kwargs={**inputs.hf_processor_mm_kwargs, KEY: DUMMY})

    def _get_mm_hashes(self, inputs: Any) -> Any:
        """These key the processor's cache, the encoder's and the prefix cache's blocks."""
        settings = {**inputs.hf_processor_mm_kwargs, KEY: "dummy" if self.is_dummy else str(self.plan)}
        self.hashes = self._stock()._get_mm_hashes(replace(inputs, hf_processor_mm_kwargs=settings))
        return self.hashes

    def _get_mm_prompt_updates(self, items: Any, settings: Any, processed: Any) -> Any:
        from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem

        from vlmprune.serving.vllm.image_plan import FIELD

        updates = dict(self._stock()._get_mm_prompt_updates(items, settings, processed))
        token = self.prompts.config.hf_config.image_token_id
        for own, item in zip(updates.get("image", ()), processed.get("image", ()), strict=True):
            (update,) = own
            rows = {
                name: None if isinstance(x.field, MultiModalBatchedField) else len(x.data)
                for name, x in item.items()
            }
            short = self.prompts.shorten(self.plan, update.content.full, item.get_data(), rows)
            field = MultiModalBatchedField(keep_on_cpu=True)
            image_plan = replace(short.image_plan, is_dummy=self.is_dummy)
            item[FIELD] = MultiModalFieldElem(data=image_plan.packed(), field=field)
            content = replace(update.content, full=short.ids, is_embed=_Slots(token, short.gap))
            own[0] = replace(update, content=content)
        return updates

    def _apply_prompt_updates(self, ids: list[int], updates: Any) -> Any:
        ids, placeholders = self._stock()._apply_prompt_updates(ids, updates)
        self.prompts.check(self.plan, ids, sum(x.content.is_embed.gap for (x,) in updates.get("image", ())))
        return ids, placeholders
