"""The plans that the page offers, with a line on each."""

from collections.abc import Sequence
from typing import Any

from vlmprune.apps.demo.form import share_of
from vlmprune.apps.demo.studio import Column
from vlmprune.errors import InputError, VLMPruneError
from vlmprune.io.loading import Checkpoint
from vlmprune.plan.plan import Plan, make_plan, plan_for_call
from vlmprune.plan.plugins import known_methods

SAVED = "saved plan"
JOINED = {"fastv+lookm": "FastV drops image tokens in prefill, and LOOK-M then bounds the cache."}


class Menu:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.saved: Plan | None = None
        self.problem = ""
        try:
            if (saved := checkpoint.saved_plan()) and not saved.exact:  # that has no budget to compare
                checkpoint.check(saved)
                self.saved = saved
        except VLMPruneError as error:  # the other plans are still worth showing
            cause = str(error).replace(checkpoint.name, checkpoint.name.rstrip("/").rpartition("/")[2])
            self.problem = f"the plan saved with this model cannot be used: {cause}"
        lines = {name: x.summary() for name, x in known_methods().items() if x.sized_by} | JOINED
        self.lines = {SAVED: f"{self.saved}, as saved with this model."} if self.saved else {}
        # Only the encoder can rule a method out, since `k` is the visitor's to set.
        self.lines |= {
            name: line for name, line in lines.items() if not plan_for_call(name).misfit(checkpoint.family)
        }

    def sizing(self, name: str) -> str:
        """What a budget means to this plan."""
        options = [
            f"{x.name}'s {x.sized_by} ({_as_clause(x.option_help()[x.sized_by])})"
            for x in self._plan(name).methods
        ]
        first = "The plan runs as saved, and then at each ticked budget. " if name == SAVED else ""
        return f"{first}A budget sets {' and '.join(options)}."

    def at_budgets(self, name: str, percents: Sequence[int], k: int) -> list[Column]:
        """Budgets that come to the same plan share one column."""
        columns = [self._as_saved()] if name == SAVED else []
        for share in sorted(set(map(share_of, percents)), reverse=True):
            size, plan = self._size(name, share), self._sized(name, share, k)
            if all(plan != x.plan for x in columns):
                columns.append(Column(f"{name} at {size}", plan, size))
        if not columns:
            raise InputError("tick at least one budget")
        return columns

    def at_one_budget(self, names: Sequence[str], percent: int, k: int) -> list[Column]:
        if not names:
            raise InputError("tick at least one method")
        share, columns = share_of(percent), []
        for name in dict.fromkeys(names):
            size = self._size(name, share)
            title = name if size == f"{share:.0%}" else f"{name} at {size}"
            columns.append(self._as_saved() if name == SAVED else Column(title, self._sized(name, share, k)))
        return columns

    def _size(self, name: str, share: float) -> str:
        """What the budget comes to, such as "25%" or "3 bits"."""
        sizes = [(x.size_for(share), x.sized_by) for x in self._plan(name).methods]
        return ", ".join(dict.fromkeys(f"{x:.0%}" if x == share else f"{x} {unit}" for x, unit in sizes))

    def _plan(self, name: str) -> Plan:
        if name not in self.lines:
            raise InputError("choose a method from the list")
        return self.saved if self.saved and name == SAVED else plan_for_call(name)

    def _as_saved(self) -> Column:
        return Column(SAVED, _arguments(self._plan(SAVED)))

    def _sized(self, name: str, share: float, k: int) -> dict[str, Any]:
        methods = self._plan(name).methods
        if name == SAVED:
            sizes = {f"{x.name}.{x.sized_by}": x.size_for(share) for x in methods}
            return _arguments(make_plan(methods, None, sizes))
        layer = {"k": k} if any(x.name == "fastv" for x in methods) else {}
        return {"method": name, **layer, **{x.sized_by: x.size_for(share) for x in methods}}


def _as_clause(description: str) -> str:
    """The first sentence of an option's description, to stand in brackets."""
    sentence = description.partition(". ")[0].removesuffix(".")
    return sentence[:1].lower() + sentence[1:]


def _arguments(plan: Plan) -> dict[str, Any]:
    return {name: value for name, value in plan.to_config().items() if name != "version"}
