"""Warning when a long answer has been written about print that a plan threw away."""

from dataclasses import replace

from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.vision.overview import print_shares
from vlmprune.errors import warn
from vlmprune.methods.vision.printed import FOR_PRINT, FULL_OF_PRINT
from vlmprune.report import Report

LONG_ANSWER = 64  # tokens


def with_warning(request: Request, report: Report) -> Report:
    """The report of a finished `generate`, with a note if it risks invented text. A plan warns only once."""
    if (cause := _cause(request)) is None:
        return report
    message = (
        f"{cause} of an image full of print, and the answer is long: a model that has lost the print invents "
        f"fluent text. To transcribe, use {FOR_PRINT}"
    )
    if request.plan not in request.warned:
        request.warned.append(request.plan)
        warn(message)
    return replace(report, notes=(*report.notes, message))


def _cause(request: Request) -> str | None:
    plan, prompt, cache = request.plan, request.prompt, request.cache
    if cache is not None and not isinstance(cache, PrunedCache):
        return None  # it was reset during the call, and no longer knows how long the answer was
    fed = request.last_width if cache is None else cache.state.columns  # all but the answer's last token
    if prompt is None or fed + 1 - prompt.end < LONG_ANSWER:
        return None
    if plan.bound is not None and cache is not None and cache.state.evicted_at:
        cause = f"{plan.bound.name} evicted entries"
    elif plan.tokens is not None and not plan.tokens.follows_print and request.has_cut:
        cause = f"{plan.tokens.name} dropped a fixed share"
    else:
        return None
    shares = print_shares(request.family, prompt.pixels, prompt.resent_images or prompt.images)
    return cause if any(x >= FULL_OF_PRINT for row in shares for x in row.values()) else None
