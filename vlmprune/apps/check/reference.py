"""The stock model on eager attention, with keys masked where pruning would have removed them.

No mask hides a token from a recurrent layer, so those run without the dropped ones.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from vlmprune.measure.runner import Result, Runner
from vlmprune.models.layers import ATTENTION, RECURRENCE, describe_layers
from vlmprune.plan.plan import Plan

Hidden = Callable[[int, int], Tensor | None]
"""From a layer and the number of keys: which keys are hidden, [kv_heads or 1, keys]."""


def forced(
    runner: Runner,
    inputs: Mapping[str, Any],
    answer: Sequence[int],
    plan: Plan | None = None,
    cache: Any = None,
) -> Result:
    """`generate` made to write `answer`, so that runs stay comparable where their choices would differ."""
    length = inputs["input_ids"].shape[1]

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        only = torch.full_like(scores, -torch.inf)
        only[:, answer[ids.shape[1] - length]] = 0
        return only

    plain: dict[str, Any] = {"do_sample": False, "num_beams": 1, "eos_token_id": None}
    wanted = {"output_logits": True, "max_new_tokens": len(answer)}
    return runner.generate(inputs, plan, cache, **plain, **wanted, logits_processor=[force])


def logits_of(result: Result, row: int = 0) -> Tensor:
    return torch.stack([step[row] for step in result.output.logits]).float().cpu()


def reference(
    runner: Runner,
    inputs: Mapping[str, Any],
    answer: Sequence[int],
    hidden: Hidden | None = None,
    after_prompt: Callable[[Any], None] | None = None,
) -> tuple[Tensor, dict[int, Tensor]]:
    """The logits of each step, and by layer the attention of the prompt's last token, averaged over heads.

    `after_prompt` may change the cache before the first decoding step.
    """
    decoder, attention, keys = runner.decoder, dict[int, Tensor](), 0

    def count(layer: Any, args: Any) -> None:
        nonlocal keys
        if after_prompt is not None and keys == inputs["input_ids"].shape[1]:
            after_prompt(cache)
        keys += args[0].shape[1]

    def hide(number: int, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        mask, new = kwargs["attention_mask"], args[0].shape[1]
        if hidden is None or (gone := hidden(number, keys)) is None:
            return None
        if mask is None:  # a lone query that sees everything
            mask = args[0].new_zeros(1, 1, new, keys)
        if len(gone) > 1:
            gone = gone.repeat_interleave(decoder.config.num_attention_heads // len(gone), dim=0)
        itself = torch.eye(keys, dtype=torch.bool, device=mask.device)[-new:]
        unseen = gone.to(mask.device)[None, :, None] & ~itself
        return args, {**kwargs, "attention_mask": torch.where(unseen, torch.finfo(mask.dtype).min, mask)}

    def note(number: int, module: Any, args: Any, output: Any) -> None:
        attention.setdefault(number, output[1][0, :, -1].float().mean(dim=0).cpu())

    def survivors(number: int) -> Tensor | None:
        gone = None if hidden is None or keys > inputs["input_ids"].shape[1] else hidden(number, keys)
        return None if gone is None else (~gone[0]).nonzero()[:, 0]

    def remove(number: int, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (kept := survivors(number)) is None:
            return None
        return args, {**kwargs, "hidden_states": kwargs["hidden_states"][:, kept], "attention_mask": None}

    def put_back(number: int, module: Any, args: Any, output: Tensor) -> Tensor | None:
        if (kept := survivors(number)) is None:
            return None
        return output.new_zeros(1, keys, output.shape[2]).index_copy_(1, kept.to(output.device), output)

    cache = DynamicCache(config=decoder.config)
    # Even a sliding layer must keep every key in its place.
    cache.layers = [DynamicLayer() if getattr(x, "is_sliding", False) else x for x in cache.layers]
    with runner.attention("eager"), ExitStack() as hooks:
        hooks.enter_context(decoder.layers[0].register_forward_pre_hook(count))
        for spec, layer in zip(describe_layers(decoder), decoder.layers, strict=True):
            mixer = layer.get_submodule(RECURRENCE if spec.is_recurrent else ATTENTION)
            first, before, after = (mixer, remove, put_back) if spec.is_recurrent else (layer, hide, note)
            hooks.enter_context(
                first.register_forward_pre_hook(partial(before, spec.index), with_kwargs=True)
            )
            hooks.enter_context(mixer.register_forward_hook(partial(after, spec.index)))
        return logits_of(forced(runner, inputs, answer, cache=cache)), attention
