"""Reading from `generate`'s arguments whether it drafts, and from what."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from vlmprune.engine.cuts.shortcuts import rounds_tokens_together
from vlmprune.engine.drafting.predictions import drafters_for, read_predictions
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.linear import FastLinears
from vlmprune.engine.speculative import Speculation
from vlmprune.report import Report


def prepare_drafts(
    request: Request, state: BatchState, inputs: dict[str, Any], setting: Callable[[str], Any]
) -> None:
    """`setting` looks a name up in the call's arguments, and then in the generation configs."""
    given, family = inputs.pop("prediction", None), request.family
    # A constraint may tell us which tokens it will force, and those are drafts that cannot be wrong.
    owners = [x for x in inputs.get("logits_processor") or () if hasattr(x, "forced_tokens")]
    if request.prompt is None or (given is None and not owners and request.plan.exact is None):
        return
    size = family.vocabulary_size
    predictions = read_predictions(given, len(request.prompt.ids), size, family.tokenizer is not None)
    if (obstacle := draft_obstacle(request, state, setting)) is not None:
        if any(predictions):
            request.draft_note = (
                f"the prediction was not used, and tokens were decoded one at a time: {obstacle}"
            )
        return
    ends = (
        [] if setting("eos_token_id") is None else torch.as_tensor(setting("eos_token_id")).flatten().tolist()
    )
    pad = setting("pad_token_id") if setting("pad_token_id") is not None else next(iter(ends), None)
    request.speculation = Speculation(
        drafters_for([x for x in predictions for _ in range(request.samples)], family.tokenizer),
        ends,
        None if pad is None else int(pad),
        setting("max_new_tokens"),
        owners[0].forced_tokens if owners else None,
        size,
        FastLinears(family.decoder, family.model.get_output_embeddings()),
    )


def draft_obstacle(request: Request, state: BatchState, setting: Callable[[str], Any]) -> str | None:
    plan, decoder = request.plan, request.family.decoder
    obstacles = {
        'the plan evicts at each step, which decode="grow" avoids': plan.evicts_while_decoding,
        "the plan renumbers positions": plan.renumbers,
        "the plan cuts between two layers that share their keys": state.cut_after_source() is not None,
        "beam search reorders the cache at each step": request.reorders_rows,
        "the call has drafts or a decoding loop of its own": request.has_drafts
        or request.has_custom_loop
        or setting("is_assistant"),
        "the cache is turned off": setting("use_cache") is False,
        "a compiled step takes one token": request.compiled_step is not None,
        "the call asks for each step's attentions or hidden states": setting("output_attentions")
        or setting("output_hidden_states"),
        "the model is in training mode": decoder.training,
    }
    return next((cause for cause, applies in obstacles.items() if applies), None) or mixes_tokens(decoder)


def mixes_tokens(decoder: Any) -> str | None:
    """Why a token's result depends on the other tokens in its pass, if it does."""
    if getattr(getattr(decoder, "rotary_emb", None), "rope_type", None) in ("dynamic", "longrope"):
        return "the model rescales its rotary positions by the length of a pass"
    return "8-bit layers round the tokens of a pass together" if rounds_tokens_together(decoder) else None


def with_drafts(request: Request, report: Report) -> Report:
    if request.draft_note is not None:
        return replace(report, notes=(*report.notes, request.draft_note))
    return report if request.speculation is None else replace(report, drafts=request.speculation.report())
