"""The file of results, which is also all that a resumed run needs."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vlmprune.errors import InputError
from vlmprune.io.files import write_text

RESULTS_VERSION = 1
WAITING, RUNNING, DONE, SKIPPED, FAILED, STOPPED = (
    "waiting",
    "running",
    "done",
    "skipped",
    "failed",
    "stopped",
)


def read_results(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"version": RESULTS_VERSION, "parts": {}}
    try:
        results = json.loads(path.read_bytes())
    except ValueError:
        results = None
    if not isinstance(results, dict) or not isinstance(results.get("parts"), dict):
        raise InputError(f"{path} is not a file of these results: choose another --out")
    if results.get("version") != RESULTS_VERSION:
        raise InputError(
            f"{path} has version {results.get('version')}; this vlmprune reads {RESULTS_VERSION}"
        )
    return results


class PartRecord:
    """One part's steps. Each change is saved at once, as the process may be killed at any moment."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name, self._results = path, name, read_results(path)
        self.fields: dict[str, Any] = self._results["parts"].setdefault(name, {"runs": 0, "steps": {}})
        self.steps: dict[str, dict[str, Any]] = self.fields["steps"]

    def save(self) -> None:
        write_text(self.path, json.dumps(self._results, indent=1) + "\n")

    def forget(self) -> None:
        self.steps.clear()
        self.fields.clear()
        self.fields.update(runs=0, steps=self.steps)

    def check_setup(self, setup: dict[str, Any]) -> None:
        """Figures from different code or hardware must not be mixed."""
        known = self.fields.setdefault("setup", {})
        for name, value in setup.items():
            if self.steps and known.get(name, value) != value:
                raise InputError(
                    f"part {self.name} in {self.path} was run with another {name} ({known[name]}, and not "
                    f"{value}): pass --again to replace it, or choose another --out"
                )
        known.update(setup)

    def expect(self, names: Iterable[str]) -> None:
        for name in names:
            self.steps.setdefault(name, {"status": WAITING, "run": 0})
        self.save()

    def pending(self) -> list[str]:
        """Those tried longest ago come first, so that a step which never ends cannot block the rest."""
        unfinished = (name for name, step in self.steps.items() if step["status"] not in (DONE, SKIPPED))
        untried = [name for name in unfinished if self.steps[name]["run"] < self.fields["runs"]]
        return sorted(untried, key=lambda name: self.steps[name]["run"])

    def having(self, *statuses: str) -> list[str]:
        return [name for name, step in self.steps.items() if step["status"] in statuses]

    @property
    def is_complete(self) -> bool:
        return bool(self.steps) and len(self.having(DONE, SKIPPED)) == len(self.steps)

    @property
    def has_failed(self) -> bool:
        return "error" in self.fields or bool(self.having(FAILED))

    def begin(self, name: str) -> None:
        self.steps[name] = {"status": RUNNING, "run": self.fields["runs"], "began": time.time()}
        self.save()

    def note(self, name: str, **fields: Any) -> None:
        self.steps[name].update(fields)
        self.save()

    def end(self, name: str, status: str, **fields: Any) -> None:
        self.note(
            name, status=status, seconds=round(time.time() - self.steps[name].pop("began"), 1), **fields
        )
