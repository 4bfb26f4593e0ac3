"""A job's answers in the shapes of OpenAI's chat completions, whole or streamed."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rapidfuzz.distance import LCSseq
from transformers.convert_slow_tokenizer import bytes_to_unicode

from vlmprune.serving.local.job import Delta, Job
from vlmprune.serving.local.text import BROKEN

REPORT_FIELDS = ("plan", "image_tokens_in", "image_tokens_out", "image_tokens_layer_average", "flop_ratio")
CACHE_FIELDS = ("cache_bytes", "stock_cache_bytes")
BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}  # the alphabet of byte-level BPE


class Reply:
    def __init__(self, job: Job, model: str, shows_pruning: bool) -> None:
        self.job, self.shows_pruning = job, shows_pruning
        self.head = {"id": job.name, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        # Some tokenizers drop the space before a text's first word, so a token is spelled after another.
        self._anchor = job.decoder.processor.tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(job.decoder.spelled(self._anchor))

    def whole(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        choices = []
        for number in range(len(self.job.choices)):
            choice, text = self._choice(number, [x for x in deltas if x.choice == number])
            choices.append(choice | {"message": {"role": "assistant", "content": "", **text}})
        return {**self.head, "object": "chat.completion", "choices": choices, "usage": self.usage()}

    def chunks(self, deltas: Sequence[Delta]) -> str:
        """Server-sent events for the tokens of one or more steps."""
        events = []
        for number in sorted({x.choice for x in deltas}):
            choice, text = self._choice(number, [x for x in deltas if x.choice == number])
            reason, choice["finish_reason"] = choice["finish_reason"], None
            if number not in self._begun:
                self._begun.add(number)
                role = {"role": "assistant", "content": ""}
                events.append(self._chunk([choice | {"delta": role, "logprobs": None}]))
            if text or choice["logprobs"]:
                events.append(self._chunk([choice | {"delta": text}]))
            if reason:
                events.append(
                    self._chunk([choice | {"delta": {}, "logprobs": None, "finish_reason": reason}])
                )
        return "".join(events)

    def usage_chunk(self) -> str:
        options = self.job.request.stream_options
        return self._chunk([], usage=self.usage()) if options and options.include_usage else ""

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> str:
        return event({**self.head, "object": "chat.completion.chunk", "choices": choices, **more})

    def _choice(self, number: int, deltas: Sequence[Delta]) -> tuple[dict[str, Any], dict[str, str]]:
        reasoning, content = "".join(x.reasoning for x in deltas), "".join(x.content for x in deltas)
        # Clients differ in the name under which they look for the reasoning.
        text = {"content": content, "reasoning_content": reasoning, "reasoning": reasoning}
        entries = [
            self._logprob(*x.logprobs[0]) | {"top_logprobs": [self._logprob(*y) for y in x.logprobs[1:]]}
            for x in deltas
            if x.logprobs
        ]
        logprobs = {"content": entries} if self.job.request.logprobs else None
        choice = {"index": number, "logprobs": logprobs, "finish_reason": deltas[-1].finish_reason}
        return choice, {name: value for name, value in text.items() if value}

    def _logprob(self, token: int, logprob: float) -> dict[str, Any]:
        text = self.job.decoder.spelled([*self._anchor, token])[self._anchor_length :]
        return {"token": text, "logprob": logprob, "bytes": self._bytes(token, text)}

    def _bytes(self, token: int, text: str) -> list[int]:
        """A token that holds part of a character has no text, so its bytes are read from the vocabulary."""
        if BROKEN in text:
            piece = self.job.decoder.processor.tokenizer.convert_ids_to_tokens(token)
            if fallback := re.fullmatch("<0x(..)>", piece):
                return [int(fallback[1], 16)]
            if BYTES.keys() >= set(piece):
                return [BYTES[x] for x in piece]
        return list(text.encode())

    def usage(self) -> dict[str, Any]:
        job, report = self.job, self.job.report
        assert report is not None and report.drafts is not None
        written = sum(len(x.tokens) for x in job.choices)
        # As OpenAI defines them: the prediction's tokens that do and do not appear in the answer.
        prediction = job.prediction if job.uses_prediction else []
        accepted = sum(LCSseq.similarity(prediction, x.tokens) for x in job.choices)
        usage = {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": job.prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": sum(x.reasoning_tokens for x in job.choices),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": len(prediction) * len(job.choices) - accepted,
            },
        }
        pruning = {name: getattr(report, name) for name in REPORT_FIELDS + CACHE_FIELDS}
        notes = dict.fromkeys(filter(None, [report.reason, *report.notes, *job.notes]))
        pruning |= {"drafts": asdict(report.drafts), "notes": list(notes)}
        return usage | ({"pruning": pruning} if self.shows_pruning else {})


def event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def error_body(message: str, status: int, field: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": None}}
