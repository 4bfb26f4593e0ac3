"""Which of a result's controls were measured at its cost, and so make a fair comparison."""

import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any

Results = Mapping[str, Any]  # the contents of results.json
Row = Mapping[str, Any]  # one of its arms

# A fair control costs at most this many times what its method does, and makes this share of its saving.
MOST_COST, LEAST_SAVING = 1.25, 0.5
ROUNDING = 0.02  # a share of the unpruned cost that is too small to count as a difference


class Controls:
    def __init__(self, results: Results) -> None:
        self.unpruned: Row = results["arms"][0]
        self._arms: dict[str, Row] = {arm["name"]: arm for arm in results["arms"]}
        self._samples: dict[str, list[Row]] = {name: [] for name in self._arms}
        for sample in results.get("samples", ()):  # the output of --json has none
            name = sample["arm"]
            self._samples[name if name in self._arms else re.sub(r" seed=-?\d+$", "", name)].append(sample)

    def samples(self, arm: Row) -> list[Row]:
        """The arm's samples, under all of its seeds."""
        return self._samples[arm["name"]]

    def of(self, arm: Row) -> dict[str, Row]:
        """The fair controls, by their kind. The random method is not compared with itself."""
        own = arm["series"].partition("(")[0]
        controls = [self._arms[name] for name in arm["lead_over_controls"]]
        return {x["series"]: x for x in controls if x["series"] != own and self._is_fair(arm, x)}

    def left_out(self, arm: Row) -> list[str]:
        """The kinds of control that could not be made as cheap as the arm."""
        controls = [self._arms[name] for name in arm["lead_over_controls"]]
        return [x["series"] for x in controls if not self._is_fair(arm, x)]

    def losses(self, arm: Row) -> list[str]:
        """The names of the fair controls that scored higher."""
        return [name for name in arm["loses_to"] if self._is_fair(arm, self._arms[name])]

    def cost(self, arm: Row, stage: str) -> float:
        """What the controls of a method in this stage are matched on, as a share of the unpruned model's."""

        def measured(row: Row) -> float:
            if stage == "vision" and self.samples(row):
                return fmean(x["image_tokens"] * x.get("encoder_share", 1) for x in self.samples(row))
            return float(row["cache_bytes" if stage == "cache" else "image_tokens_layer_average"])

        return measured(arm) / (measured(self.unpruned) or 1)

    def _is_fair(self, arm: Row, control: Row) -> bool:
        if control["stage"] is None:  # the question alone, which is not meant to match any cost
            return True
        own, other = self.cost(arm, arm["stage"]), self.cost(control, arm["stage"])
        return other <= max(own + ROUNDING, min(MOST_COST * own, 1 - LEAST_SAVING * (1 - own)))
