"""The stock model on eager attention, with keys masked where pruning would have removed them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from vlmprune.plan import Plan
from vlmprune.runner.runner import Result, Runner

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
    runner: Runner, inputs: Mapping[str, Any], answer: Sequence[int], hidden: Hidden | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The logits of each step, and by layer the attention of the prompt's last token, averaged over heads."""
    decoder, attention = runner.decoder, list[Tensor]()

    def hide(number: int, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        mask = kwargs["attention_mask"]
        new = args[0].shape[1]
        keys = new + cache.layers[number].get_seq_length() if number < len(cache.layers) else new
        if hidden is None or (gone := hidden(number, keys)) is None:
            return None
        if mask is None:  # a lone query that sees everything
            mask = args[0].new_zeros(1, 1, new, keys)
        if len(gone) > 1:
            gone = gone.repeat_interleave(decoder.config.num_attention_heads // len(gone), dim=0)
        itself = torch.eye(keys, dtype=torch.bool, device=mask.device)[-new:]
        unseen = gone.to(mask.device)[None, :, None] & ~itself
        return args, {**kwargs, "attention_mask": torch.where(unseen, torch.finfo(mask.dtype).min, mask)}

    def note(module: Any, args: Any, output: Any) -> None:
        if len(attention) < len(decoder.layers):
            attention.append(output[1][0, :, -1].float().mean(dim=0).cpu())

    cache = DynamicCache()  # with no config, even a sliding layer keeps every key in its place
    with runner.attention("eager"), ExitStack() as hooks:
        for number, layer in enumerate(decoder.layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(hide, number), with_kwargs=True))
            hooks.enter_context(layer.self_attn.register_forward_hook(note))
        return logits_of(forced(runner, inputs, answer, cache=cache)), attention
