"""What a run over many files is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmprune.io.load_options import LOAD_OPTIONS, LoadOptions
from vlmprune.io.schema import Schema
from vlmprune.measure.keys import digest, plan_text
from vlmprune.plan.plan import Plan

OPTIONAL_SETTINGS = (*LOAD_OPTIONS, "schema")  # a line leaves these out unless they are set


@dataclass(frozen=True)
class Job:
    files: Sequence[str]
    pages: str | None
    out: Path | None  # None prints the lines
    batch_size: int
    stops_loops: bool
    uses_ocr: bool
    audit: float  # the share of the answers to audit
    # All that follows decides an answer.
    prompts: Sequence[str]
    schema: Schema | None
    plan: Plan | None
    max_new_tokens: int | None
    keeps_tags: bool | None
    dtype: str
    longest_edge: int | None
    frames: int
    dpi: int | None
    loading: LoadOptions

    def settings(self) -> dict[str, Any]:
        """Those that all the answers share, which leaves out the prompt."""
        names = ("max_new_tokens", "dtype", "longest_edge", "frames", "dpi")
        # The order of a schema's fields shapes the answer, so it is part of the digest.
        optional = dict.fromkeys(OPTIONAL_SETTINGS) | self.loading.given()
        optional["schema"] = self.schema and digest(self.schema.grammar)
        return {"plan": plan_text(self.plan), **{name: getattr(self, name) for name in names}, **optional}
