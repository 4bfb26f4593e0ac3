"""Saying why a stage removed nothing, or less than was meant."""

from bisect import bisect_left
from typing import Any

import torch

from vlmprune.engine.inputs.context import Context
from vlmprune.errors import warn
from vlmprune.methods.cache.base import BUDGET_FLOOR, CacheMethod
from vlmprune.methods.cache.quantising import BLOCK
from vlmprune.report import Report
from vlmprune.spans import Kind


def explain(context: Context, report: Report, evicted: bool) -> dict[str, Any]:
    """A report's `notes`, and its `reason` if no stage has removed anything."""
    encoder, vision, spans = report.encoder, context.plan.vision, context.spans
    share = encoder.patches_layer_average / encoder.patches_in if encoder and encoder.patches_in else 1
    no_image = "this turn holds no new image" if context.past.columns else "the prompt holds no image"
    idle = []
    if vision is not None and share >= 1:
        idle.append(vision.why_idle() if report.image_tokens_in else no_image)
    if context.plan.tokens is not None and not context.pools:
        idle.append(_idle_tokens(context) if report.image_tokens_in else no_image)
    layers = context.cache.kv_layers if context.cache is not None else []
    is_packed = any(layer.packed_width for layer in layers)
    if isinstance(context.plan.cache, CacheMethod) and not evicted:
        idle.append(_idle_cache(context, context.plan.cache))
    elif context.plan.quantiser is not None and not is_packed:
        idle.append(_idle_quantiser(context) if report.image_tokens_in else no_image)
    idle, notes = list(dict.fromkeys(idle)), _floor_notes(context)
    notes += context.plan.caveats(context.request.family)
    if vision is not None and share < 1 and (shortfall := vision.shortfall(share)):
        notes.append(shortfall)
    notes += _moved_cuts(context) + _unseen_images(context)
    if is_packed and (sliding := sum(layer.spec.slides for layer in layers)):
        notes.append(f"{sliding} of {len(layers)} layers have a sliding window, and were not packed")
    if context.pools and (spans.image & ~_prunable(context)).any():
        notes.append(
            "some images come after the first label and count as part of the answer, so they were kept whole"
        )
    if share < 1 or context.removes_tokens or evicted or is_packed or context.plan.exact:
        return {"reason": None, "notes": (*idle, *notes)}
    return {"reason": "; ".join(idle), "notes": tuple(notes)}


def _prunable(context: Context) -> torch.Tensor:
    """The image tokens that are part of a prompt."""
    prunable = context.spans.prompt_images.clone()
    for turn in context.turns:
        prunable[turn.row] |= turn.is_image & turn.prompt
    return prunable


def _moved_cuts(context: Context) -> list[str]:
    if not context.pools or (method := context.plan.tokens) is None or not method.reads_attention:
        return []
    return [
        f"{method.name} read the attention of layer {cut.reads}, the nearest to layer {cut.asked - 1} "
        f"that it could, and cut before layer {cut.layer}"
        for cut in context.state.own_cuts
        if cut.reads not in (None, cut.asked - 1)
    ]


def _unseen_images(context: Context) -> list[str]:
    method = context.plan.tokens
    if method is None or not method.follows_print:
        return []
    if all(x in context.printed[turn.row] for turn in context.turns for x in turn.images):
        return []
    cause = "the call has no pixels" if context.request.family.has_encoder else "this model has no encoder"
    return [f"keep=auto could not look for print, as {cause}, so keep is {method.for_print(None).keep}"]


def _idle_tokens(context: Context) -> str:
    assert context.plan.tokens is not None
    if not (most := int((_prunable(context) & context.encoded).sum(dim=1).max())):
        return "every image comes after the first label, so it is part of the answer"
    method = context.plan.tokens
    return f"keep={method.keep} covers " + (
        f"every {method.per}" if method.per else f"all {most} image tokens"
    )


def _idle_cache(context: Context, method: CacheMethod) -> str:
    if method.unbounded:
        return "budget=1.0 sets no bound"
    if method.decode == "grow" and not context.spans.prompt.any():
        return 'decode="grow" compresses prompts only, and this call has none'
    budgets = ", ".join(dict.fromkeys(str(row.budget) for row in context.state.rows))
    return f"the cache is within its budget of {budgets} entries" + " after the prompt" * (
        method.decode == "grow"
    )


def _idle_quantiser(context: Context) -> str:
    if all(layer.slides for layer in context.state.layers if layer.has_keys):
        return "every layer has a sliding window, and only the others are packed"
    return f"the image entries fill no block of {BLOCK}"


def _floor_notes(context: Context) -> list[str]:
    method = context.plan.bound
    if method is None or context.past.columns or isinstance(method.budget, int):
        return []
    tokens = int(context.spans.prompt.sum(dim=1).min())
    if method.share_of(tokens) >= BUDGET_FLOOR:
        return []
    return [
        f"budget={method.budget} of {tokens} prompt tokens is {method.share_of(tokens)} entries, "
        f"raised to the floor of {BUDGET_FLOOR}"
    ]


def warn_of_shortfalls(context: Context) -> None:
    plan, spans, state = context.plan, context.spans, context.state
    is_guided = any(x.reads_question is not False for x in (context.pools and plan.tokens, plan.bound) if x)
    if is_guided and context.decoder.training and context.request.prompt is None and spans.labelled is None:
        warn(
            "this training step has no labels, so its answer counts as prompt and helps to choose what is "
            "kept: pass answer_mask=, or use a method that ignores the question"
        )
    if (plan.tokens or plan.cache) and (spans.image.any(dim=1) & ~_prunable(context).any(dim=1)).any():
        warn(
            "the labels begin before the first image, so the image counts as part of the answer and is not "
            "pruned: set the prompt's labels to -100"
        )
    for kind, find in (("budget", _outgrown_budget), ("text", _lost_text)):
        if plan.bound is not None and kind not in state.warned and (message := find(context, plan.bound)):
            state.warned |= {kind}
            warn(message)


def _outgrown_budget(context: Context, method: CacheMethod) -> str | None:
    """A fraction is of the first prompt, which may have been only a system prompt."""
    if isinstance(method.budget, int) or not context.past.columns:
        return None
    prompts, state = context.spans.prompt.sum(dim=1).tolist(), context.state
    for row, new, before in zip(state.rows, prompts, context.past.lengths, strict=True):
        share, budget = method.share_of(new), row.budget or 0
        if share > 2 * budget or (share > budget and new >= 4 * before):
            return (
                f"budget={method.budget} became {budget} entries on this cache's first prompt, "
                f"and stays so for this turn of {new} tokens: "
                f"give a count instead, such as budget={method.share_of(before + new)}"
            )
    return None


def _lost_text(context: Context, method: CacheMethod) -> str | None:
    if method.text_capacity(BUDGET_FLOOR) is None or not (rows := _rows_that_lost_text(context)):
        return None
    state = context.state
    needed = max(_budget_for_text(method, state.rows[i].text, state.lengths[i], state.keyed) for i in rows)
    return f"{method.name} had to evict prompt text to stay within its budget; budget={needed} would hold it"


def _rows_that_lost_text(context: Context) -> list[int]:
    assert context.cache is not None
    longest = max(context.state.lengths)  # a layer that slides loses text in any case
    layers = [layer.slots for layer in context.cache.kv_layers if not layer.spec.forgets(longest)]
    texts = [((slots.kinds[:, 0] == Kind.TEXT) & slots.present()).sum(dim=1) for slots in layers]
    held = torch.stack([x.to(texts[0].device) for x in texts]).tolist() if texts else []  # in one wait
    return [
        i for i, row in enumerate(context.state.rows) if any(counts[i] < len(row.text) for counts in held)
    ]


def _budget_for_text(method: CacheMethod, text: tuple[int, ...], length: int, layers: int) -> int:
    def holds_text(budget: int) -> bool:
        recent, places = method.text_capacity(min(method.layer_budgets(budget, layers))) or (0, 0)
        return bisect_left(text, length - recent) <= places

    candidates = range(max(2, method.fixed_parts()[0] + 1), 4 * length + method.fixed_parts()[0])
    return candidates.start + bisect_left(candidates, True, key=holds_text)
