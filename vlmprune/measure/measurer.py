"""Answering a conversation under one treatment, and storing the answer with what it cost."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from vlmprune.errors import warn
from vlmprune.io.chat import (
    Chat,
    Part,
    images_in,
    takes_video,
    videos_in,
    with_fewer_frames,
    without_images,
)
from vlmprune.io.video import Video
from vlmprune.measure.encoder_cache import DiskEncoderCache
from vlmprune.measure.keys import digest, plan_key
from vlmprune.measure.migration import old_plan_key
from vlmprune.measure.responder import (
    Likelihood,
    ModelResponder,
    for_likelihood,
    generate_arguments,
    read_likelihoods,
    seeded,
)
from vlmprune.measure.runner import Runner
from vlmprune.measure.store import STORE_VERSION, AnswerStore, Record
from vlmprune.methods import Method
from vlmprune.models import family_of
from vlmprune.models.layers import layers_with_keys
from vlmprune.plan.options import abridged
from vlmprune.plan.plan import Plan

SHIFT = 2  # pixels


@dataclass(frozen=True)
class Treatment:
    """What is done to a request: a plan, or a control such as smaller images. The default is stock."""

    plan: Plan | None = None
    image_tokens: int | None = None  # shrink the images until they make about this many
    share: float = 1.0  # the same as a share of the unpruned model's, by which a video loses frames instead
    blind: bool = False  # leave the images out
    longest_edge: int | None = None
    shifted: bool = False  # move the images by SHIFT, which loses nothing and so shows the model's own noise

    def __str__(self) -> str:
        if self.shifted:
            return "noise floor"
        if self.plan is None:
            return "unpruned" if self.longest_edge is None else f"longest_edge={self.longest_edge}"
        return " + ".join(map(_method_label, self.plan.methods))


def _method_label(method: Method) -> str:
    shown = {method.sized_by, *method.changed_options()}
    return " ".join([method.name, *(f"{k}={abridged(v)}" for k, v in method.options().items() if k in shown)])


@dataclass(frozen=True)
class Measured:
    """One response, and what it cost."""

    response: Any
    prompt_tokens: int
    image_tokens: int
    image_tokens_layer_average: float
    answer_tokens: int
    answer_tokens_cached: int
    cache_entries: float  # mean over the layers with keys
    cache_bytes: int
    flops: int
    encoder_seconds: float
    prefill_seconds: float
    decode_seconds: float
    warnings: list[str]
    encoder_share: float = 1.0  # of stock's patches, averaged over its layers
    was_cut: bool = False  # by the token limit

    @property
    def seconds(self) -> float:
        return self.encoder_seconds + self.prefill_seconds + self.decode_seconds


class MeasuredAnswers(AnswerStore):
    """A folder with one file for each process. Every process reads all of them, and writes only its own."""

    def __init__(self, folder: Path, process: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(folder / f"process-{process}.jsonl")
        self.by_key: dict[str, Measured] = {}
        for path in sorted(folder.glob("process-*.jsonl")):
            records = list(self.read(path))
            if self.needs_rewrite:  # only reading this process's own file sets it
                self.rewrite(records)
            for record in records:
                values = {x.name: record[x.name] for x in fields(Measured) if x.name in record}
                self.by_key.setdefault(record["key"], Measured(**values))

    def is_valid(self, record: Record) -> bool:
        required = (x.name for x in fields(Measured) if x.default is MISSING)
        return isinstance(record.get("key"), str) and all(name in record for name in required)

    def on_invalid(self, path: Path, number: int) -> None:
        warn(f"{path}, line {number} is damaged; that answer is made again")

    def add(self, key: str, measured: Measured) -> None:
        self.append([{"version": STORE_VERSION, "key": key, **asdict(measured)}])
        self.by_key[key] = measured


class Measurer:
    """Answers each request once. The key holds all that decides an answer: the model, request and plan."""

    def __init__(
        self,
        model: Any,
        processor: Any,
        plans: Sequence[Plan],
        fingerprint: str,
        folder: Path,
        features_folder: Path | None = None,
        process: int = 0,
        warms_each_plan: bool = False,
    ) -> None:
        """`plans` are those that will run, and `fingerprint` identifies the model.

        With `warms_each_plan`, every plan and image size runs once untimed, encoder included.
        """
        self.warms_each_plan, self._warm = warms_each_plan, set[str]()
        self.model, self.family = model, family_of(model)(model)
        self.responder = ModelResponder(model, processor)
        self.features = DiskEncoderCache(
            self.family, plans, features_folder or folder / "encoded", fingerprint
        )
        self.store = MeasuredAnswers(folder / "answers", process)
        self.runner = Runner(model, encoder_cache=self.features)
        self.identity = digest(
            fingerprint,
            processor.image_processor.to_dict(),
            processor.video_processor.to_dict() if takes_video(processor) else None,
            processor.chat_template,
            len(processor.tokenizer),
            {
                k: v
                for k, v in self.model.generation_config.to_diff_dict().items()
                if k != "transformers_version"
            },
        )
        self._prepared: dict[str, Any] = {}
        self._chat_keys: dict[int, tuple[Chat, str]] = {}

    def next_question(self) -> None:
        """Free the inputs that were kept for the treatments of the last question."""
        self._prepared.clear()
        self._chat_keys.clear()

    def chat_key(self, chat: Chat) -> str:
        if id(chat) not in self._chat_keys:
            parts = [(turn.role, [_part_key(x) for x in turn.parts]) for turn in chat]
            self._chat_keys[id(chat)] = chat, digest(parts)
        return self._chat_keys[id(chat)][1]

    def measure(
        self, chat: Chat, treatment: Treatment, asked: Mapping[str, Any] | str, repeat: int = 0
    ) -> Measured:
        """`asked` is the generation settings, or the answer whose likelihood is wanted."""
        edge = treatment.longest_edge
        if treatment.shifted:
            chat = tuple(replace(turn, parts=tuple(map(_shifted, turn.parts))) for turn in chat)
        if treatment.image_tokens is not None and videos_in(chat):
            chat = with_fewer_frames(chat, treatment.share)
        elif treatment.image_tokens is not None and images_in(chat):
            sizes = [image.size for image in images_in(chat)]
            edge = self.family.longest_edge_for(self.responder.processor, sizes, treatment.image_tokens)
        input_key = digest(
            self.chat_key(chat), edge, treatment.blind, asked if isinstance(asked, str) else None
        )
        key = digest(self.identity, input_key, plan_key(treatment.plan), asked, repeat)
        if key not in self.store.by_key and (old_plan := old_plan_key(treatment.plan)):
            old_key = digest(self.identity, input_key, old_plan, asked, repeat)
            if old_key in self.store.by_key:
                self.store.add(key, self.store.by_key[old_key])
        if key not in self.store.by_key:
            if input_key not in self._prepared:
                shown = without_images(chat) if treatment.blind else chat
                self._prepared[input_key] = self._prepare(shown, edge, asked)
            self._warm_up(self._prepared[input_key], treatment.plan, edge)
            # Sampling gets the same seed in every process, and under every treatment.
            torch.manual_seed(int(digest(self.chat_key(chat), repeat)[:8], 16))
            self.store.add(key, self._run(self._prepared[input_key], treatment.plan, asked))
        return self.store.by_key[key]

    def _warm_up(self, inputs: Any, plan: Plan | None, edge: int | None) -> None:
        if not self.warms_each_plan:
            self.runner.warm_up(inputs, plan)
        elif (key := digest(plan_key(plan), edge)) not in self._warm:
            Runner(self.model).generate(inputs, plan, max_new_tokens=2, do_sample=False)
            self._warm.add(key)

    def _prepare(self, chat: Chat, edge: int | None, asked: Mapping[str, Any] | str) -> Any:
        responder = self.responder
        if edge is not None:
            processor = copy.copy(responder.processor)
            processor.image_processor = copy.deepcopy(processor.image_processor)
            if takes_video(processor):
                processor.video_processor = copy.deepcopy(processor.video_processor)
            self.family.set_longest_edge(processor, edge)
            responder = ModelResponder(self.model, processor)
        return (
            responder.labelled_inputs([chat], [asked]) if isinstance(asked, str) else responder.inputs([chat])
        )

    def _run(self, inputs: Any, plan: Plan | None, asked: Mapping[str, Any] | str) -> Measured:
        length = inputs["input_ids"].shape[1]
        response: object
        was_cut = False
        if isinstance(asked, str):
            result = self.runner.forward(for_likelihood(self.model, inputs, plan is not None), plan)
            response = list(read_likelihoods(result.output.logits, inputs["labels"])[0])
            answer_tokens = int((inputs["labels"] >= 0).sum())
            prompt_tokens = length - answer_tokens
        else:
            with seeded(asked):
                result = self.runner.generate(inputs, plan, **generate_arguments(asked))
            response = self.responder.decode(result.output.sequences[0, length:], asked)
            was_cut = self.responder.decoder.was_cut(result.output.sequences[0, length:])
            prompt_tokens, answer_tokens = length, result.output.sequences.shape[1] - length

        cache, report, timing = result.cache, result.report, result.timing
        image_tokens = sum(visual.tokens for visual in self.features.visuals(inputs))
        encoder = report and report.encoder
        return Measured(
            encoder_share=encoder.patches_layer_average / encoder.patches_in
            if encoder and encoder.patches_in
            else 1.0,
            response=response,
            was_cut=was_cut,
            prompt_tokens=prompt_tokens,
            image_tokens=image_tokens,
            image_tokens_layer_average=report.image_tokens_layer_average if report else image_tokens,
            answer_tokens=answer_tokens,
            answer_tokens_cached=int(cache.get_seq_length()) - prompt_tokens,
            cache_entries=fmean(layer.keys.shape[2] for layer in layers_with_keys(cache)),
            cache_bytes=result.cache_bytes,
            flops=result.flops,
            encoder_seconds=timing.encoder,
            prefill_seconds=timing.prefill,
            decode_seconds=timing.decode,
            warnings=result.warnings,
        )


def _shifted(part: Any) -> Any:
    """An image or a video, moved down and to the right. The strip that this uncovers stays as it was."""
    if isinstance(part, str):
        return part
    if isinstance(part, Video):
        return replace(part, frames=tuple(map(_shifted, part.frames)))
    moved = part.copy()
    moved.paste(part, (SHIFT, SHIFT))
    return moved


def _part_key(part: Part) -> object:
    if isinstance(part, Video):
        return [image_key(frame) for frame in part.frames], part.metadata()
    return part if isinstance(part, str) else image_key(part)


def image_key(image: Any) -> str:
    return digest(image.size, hashlib.sha256(image.tobytes()).hexdigest())


@dataclass
class MeasuringResponder:
    """Responds under one treatment, and records the cost of each response that it gives."""

    measurer: Measurer
    treatment: Treatment
    repeat: int = 0
    costs: list[Measured] = field(default_factory=list)

    def _ask(self, chat: Chat, asked: Mapping[str, Any] | str) -> Any:
        self.costs.append(self.measurer.measure(chat, self.treatment, asked, self.repeat))
        return self.costs[-1].response

    def generate(self, chats: Sequence[Chat], settings: Mapping[str, Any]) -> list[str]:
        return [self._ask(chat, settings) for chat in chats]

    def likelihoods(self, chats: Sequence[Chat], answers: Sequence[str]) -> list[Likelihood]:
        return [tuple(self._ask(chat, answer)) for chat, answer in zip(chats, answers, strict=True)]
