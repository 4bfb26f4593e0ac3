"""Under plain lmms-eval: sizing a plan for each request, and adding up what the requests really cost."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vlmprune.api import last_report, plan_of
from vlmprune.errors import OptionError
from vlmprune.models import family_of
from vlmprune.models.layers import describe_layers
from vlmprune.plan.cuts import sized_for
from vlmprune.plan.plan import Plan

COSTS = (
    "image_tokens_in",
    "image_tokens_out",
    "image_tokens_layer_average",
    "flops",
    "stock_flops",
    "cache_bytes",
    "stock_cache_bytes",
)


def check_sizable(plan: Plan | None, options: Mapping[str, Any]) -> None:
    if plan is None or plan.tokens is None:
        raise OptionError("tokens sizes a token method, and the plan has none")
    if any(key.rpartition(".")[2] in ("keep", "r") for key in options):
        raise OptionError("give tokens or keep, not both: tokens solves for keep")


class Meter:
    def __init__(self, model: Any, tokens: int | None) -> None:
        """`tokens` is the image tokens that each request is to have, averaged over layers."""
        self.model, self.tokens = model, tokens
        self.totals: Counter[str] = Counter()

    def sizing(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """What to add to the call. None if the rows need different sizes, and so calls of their own."""
        if self.tokens is None or (plan := plan_of(self.model)) is None or plan.tokens is None:
            return {}
        model = self.model.get_base_model() if hasattr(type(self.model), "get_base_model") else self.model
        family = family_of(model)(model)
        decoded = family.as_decoded(inputs, generating=False)
        rows = [
            ids[mask != 0].tolist()
            for ids, mask in zip(decoded["input_ids"], decoded["attention_mask"], strict=True)
        ]
        totals = {sum(x.tokens for x in row) for row in family.locate(rows, decoded)} - {0}
        sized = [sized_for(plan.tokens, self.tokens, n, describe_layers(family.decoder)) for n in totals]
        if len({method.keep for method in sized}) > 1:
            return None
        return {"pruning": [sized[0] if x is plan.tokens else x for x in plan.methods]} if sized else {}

    def note(self, generated: int) -> None:
        """After each call."""
        self.totals["generated"] += generated
        if plan_of(self.model) is not None:
            report = last_report(self.model)
            self.totals.update({name: getattr(report, name) for name in COSTS}, requests=len(report.rows))

    def take(self) -> tuple[int, dict[str, float]]:
        """The tokens generated since it was last asked, and the mean costs of a request."""
        totals, self.totals = self.totals, Counter()
        return totals["generated"], {x: totals[x] / totals["requests"] for x in COSTS if totals["requests"]}
