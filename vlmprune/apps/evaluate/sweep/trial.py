"""Answering one question under one treatment, and measuring what that costs."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from vlmprune.apps.evaluate.responder import (
    Likelihood,
    ModelResponder,
    for_likelihood,
    generate_arguments,
    read_likelihoods,
    seeded,
)
from vlmprune.apps.evaluate.sweep.arms import Treatment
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
from vlmprune.measure.encoder_cache import EncoderCache
from vlmprune.measure.journal import Journal, Measured
from vlmprune.measure.keys import digest, plan_keys
from vlmprune.measure.runner import Runner
from vlmprune.models.layers import layers_with_keys
from vlmprune.plan.plan import Plan


class Bench:
    """The model, and what is kept between trials."""

    def __init__(
        self, responder: ModelResponder, features: EncoderCache, journal: Journal, fingerprint: str
    ) -> None:
        self.responder, self.features, self.journal = responder, features, journal
        self.model, self.family = responder.model, features.family
        self.runner = Runner(self.model, encoder_cache=features)
        processor = responder.processor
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
        self._prepared.clear()
        self._chat_keys.clear()

    def chat_key(self, chat: Chat) -> str:
        if id(chat) not in self._chat_keys:
            parts = [(turn.role, [_part_key(x) for x in turn.parts]) for turn in chat]
            self._chat_keys[id(chat)] = chat, digest(parts)
        return self._chat_keys[id(chat)][1]

    def measure(
        self, chat: Chat, treatment: Treatment, asked: Mapping[str, Any] | str, repeat: int
    ) -> Measured:
        """`asked` is the generation settings, or the answer whose likelihood is wanted."""
        edge = treatment.longest_edge
        if treatment.image_tokens is not None and videos_in(chat):
            chat = with_fewer_frames(chat, treatment.share)
        elif treatment.image_tokens is not None and images_in(chat):
            sizes = [image.size for image in images_in(chat)]
            edge = self.family.longest_edge_for(self.responder.processor, sizes, treatment.image_tokens)
        seen = digest(self.chat_key(chat), edge, treatment.blind, asked if isinstance(asked, str) else None)
        keys = [digest(self.identity, seen, plan, asked, repeat) for plan in plan_keys(treatment.plan)]
        if (measured := self.journal.find(keys)) is None:
            if seen not in self._prepared:
                self._prepared[seen] = self._prepare(
                    without_images(chat) if treatment.blind else chat, edge, asked
                )
            self.runner.warm_up(self._prepared[seen], treatment.plan)
            torch.manual_seed(int(digest(self.chat_key(chat), repeat)[:8], 16))  # alike in any process or arm
            measured = self._run(self._prepared[seen], treatment.plan, asked)
            self.journal.add(keys[0], measured)
        return measured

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


def _part_key(part: Part) -> object:
    if isinstance(part, Video):
        return [image_key(frame) for frame in part.frames], part.metadata()
    return part if isinstance(part, str) else image_key(part)


def image_key(image: Any) -> str:
    return digest(image.size, hashlib.sha256(image.tobytes()).hexdigest())


@dataclass
class Trial:
    """A responder for one arm on one document. It notes the cost of each response that it gives."""

    bench: Bench
    treatment: Treatment
    repeat: int = 0
    costs: list[Measured] = field(default_factory=list)

    def _ask(self, chat: Chat, asked: Mapping[str, Any] | str) -> Any:
        self.costs.append(self.bench.measure(chat, self.treatment, asked, self.repeat))
        return self.costs[-1].response

    def generate(self, chats: Sequence[Chat], settings: Mapping[str, Any]) -> list[str]:
        return [self._ask(chat, settings) for chat in chats]

    def likelihoods(self, chats: Sequence[Chat], answers: Sequence[str]) -> list[Likelihood]:
        return [tuple(self._ask(chat, answer)) for chat, answer in zip(chats, answers, strict=True)]
