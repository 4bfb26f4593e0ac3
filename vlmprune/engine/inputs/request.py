"""One `generate` call, or one direct forward call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor

from vlmprune.engine.compat import given_cache
from vlmprune.engine.inputs.prompt import Prompt
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.methods.tokens.inputs import ImageTokens
from vlmprune.models import Family
from vlmprune.plan.plan import Plan
from vlmprune.report import Report
from vlmprune.spans import Located

ByRow = list[list[EncoderOutput]]


class EncodedAhead(NamedTuple):
    """The encoder's outputs for images that `generate` encoded before any forward."""

    modality: str
    by_row: ByRow
    features: Callable[[], Any] | None  # a weak reference; None if forwards get them within embeddings


class Merge(NamedTuple):
    """A choice whose survivors the method rewrites."""

    row: int
    columns: Tensor  # of the candidates
    tokens: ImageTokens
    kept: Tensor  # indices among them


class FirstSelection(NamedTuple):
    """With no cache: the first forward's embeddings, and what it decided at each cut."""

    embeds: Tensor
    kept: list[Tensor]
    merges: dict[int, list[Merge]]


@dataclass
class Request:
    """Nothing that it holds refers back to it, so all is freed when the call returns."""

    plan: Plan
    family: Family
    publish: Callable[[Report], None] | None = None
    encoded_ahead: list[EncodedAhead] = field(default_factory=list)
    warned: list[Plan] = field(default_factory=list)  # the model's plans that have warned of long answers
    # Read from `generate`'s arguments:
    prompt: Prompt | None = None
    samples: int = 1  # the beams or samples that each prompt becomes
    reorders_rows: bool = False  # as beam search does after each step
    has_drafts: bool = False
    has_custom_loop: bool = False
    chunk_size: int | None = None
    compiled_step: Callable[..., Tensor] | None = None
    speculation: Any = None  # the `Speculation`, if the call drafts
    draft_note: str | None = None  # why its prediction cannot be used
    joint: Any = None  # the `JointStep`, if its one forward decodes for several caches
    # Left by its forwards:
    encoder_outputs: dict[str, ByRow] = field(default_factory=dict)  # the current one's, by modality
    located: tuple[Tensor, Located] | None = None  # a direct one's ids, and the images among them
    mask: tuple[Tensor, Tensor] | None = None  # its attention mask, and a copy of that on the host
    caches: WeakSet[PrunedCache] = field(default_factory=WeakSet)
    cache: PrunedCache | None = None  # the longest of them, whose report is the request's
    last_width: int = 0
    has_compiled: bool = False
    has_cut: bool = False  # whether the token method has dropped anything
    last_report: Report | None = None
    first_selection: FirstSelection | None = None

    @property
    def started(self) -> bool:
        return self.last_width > 0

    @property
    def is_drafting(self) -> bool:
        """Whether the forward that is running checks drafts, and so adds nothing to the answer itself."""
        return self.speculation is not None and self.speculation.is_running

    def note_forward(self, cache: PrunedCache | None, width: int) -> None:
        self.last_width = width
        if cache is not None:
            self.caches.add(cache)
            if self.cache is None or cache.get_seq_length() >= self.cache.get_seq_length():
                self.cache = cache

    def for_forward(self, inputs: Mapping[str, Any]) -> Request:
        """This request if the forward runs its prompt or its answer; else a new one, as for a direct call.

        Guidance and contrastive decoding run other prompts within `generate`, even before its own.
        """
        if self._owns(inputs):
            return self
        return Request(self.plan, self.family, None if self.started else self.publish, self.encoded_ahead)

    @property
    def awaits_its_prompt(self) -> bool:
        """Whether the next forward must be the prompt, as it is in transformers' own loops."""
        return self.prompt is not None and not (self.started or self.has_custom_loop or self.has_drafts)

    def _owns(self, inputs: Mapping[str, Any]) -> bool:
        cache, ids, prompt = given_cache(inputs), inputs.get("input_ids"), self.prompt
        fed = inputs.get("inputs_embeds") if ids is None else ids
        if prompt is None or fed is None:
            return False
        width, seen = fed.shape[1], 0 if cache is None else cache.get_seq_length()
        if seen >= prompt.end:
            shown = [] if width == 1 or ids is None or self.has_drafts else self.family.modalities(inputs)
            return cache in self.caches and not any((fed == self.family.token_ids[x]).any() for x in shown)
        is_next_step = cache is None and self.cache is None and width == self.last_width + 1
        may_go_on = self.has_drafts or is_next_step
        return (may_go_on or seen + width == prompt.end) and prompt.begins(
            self.family, inputs, seen, self.samples
        )

    def copies(self, rows: int) -> int:
        """How many of a forward's `rows` each prompt has become."""
        return 1 if self.prompt is None else max(1, rows // len(self.prompt.ids))

    def report(self, report: Report | None) -> None:
        self.last_report = report or self.last_report
        if self.publish is not None and report is not None:
            self.publish(report)
