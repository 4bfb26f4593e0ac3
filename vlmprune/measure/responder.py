"""Getting answers and likelihoods from a model, with lmms-eval's generation settings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from inspect import signature
from typing import Any, Protocol

import torch

from vlmprune.api import plan_of
from vlmprune.errors import InputError
from vlmprune.io.answers import Decoder
from vlmprune.io.chat import Chat, chat_inputs, placed, videos_in
from vlmprune.measure.meter import Meter

Likelihood = tuple[float, bool]
"""The answer's mean loss, as lmms-eval's LLaVA wrappers give it, and whether greedy decoding writes it."""

DEFAULT_NEW_TOKENS = 1024
# Tasks carry these for other models' wrappers.
NOT_FOR_GENERATE: tuple[str, ...] = (
    "until",
    "image_aspect_ratio",
    "image_sizes",
    "max_gen_toks",
    "skip_special_tokens",
)
NOT_FOR_GENERATE += ("stop_sequences", "seed")
UNLESS_MARKUP = "unless markup"
SAMPLING = ("temperature", "top_p", "top_k")


class Responder(Protocol):
    def generate(self, chats: Sequence[Chat], settings: Mapping[str, Any]) -> list[str]: ...

    def likelihoods(self, chats: Sequence[Chat], answers: Sequence[str]) -> list[Likelihood]: ...


class ModelResponder:
    def __init__(self, model: Any, processor: Any, meter: Meter | None = None) -> None:
        self.model, self.processor, self.meter = model, processor, meter
        self.cut_answers = 0

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.processor, self.model.generation_config, keeps_tags=True)

    def inputs(self, chats: Sequence[Chat]) -> Any:
        inputs = chat_inputs(self.processor, self.model.config, chats, may_overrun=True)
        return placed(inputs, self.model.device, self.model.dtype)

    def generate(self, chats: Sequence[Chat], settings: Mapping[str, Any]) -> list[str]:
        if _have_unequal_videos(chats):
            return [answer for chat in chats for answer in self.generate([chat], settings)]
        inputs = self.inputs(chats)
        if (sizing := self._sizing(inputs)) is None:
            return [answer for chat in chats for answer in self.generate([chat], settings)]
        arguments = {"use_cache": True, **generate_arguments(settings)}  # some checkpoints ship with it off
        with seeded(settings):
            sequences = self.model.generate(**inputs, **arguments, **sizing, return_dict_in_generate=False)
        answers = sequences[:, inputs["input_ids"].shape[1] :]
        if self.meter is not None:
            self.meter.note(int((answers != (self.processor.tokenizer.pad_token_id or -1)).sum()))
        self.cut_answers += sum(map(self.decoder.was_cut, answers))
        return [self.decode(row, settings) for row in answers]

    def _sizing(self, inputs: Any) -> dict[str, Any] | None:
        return {} if self.meter is None else self.meter.sizing(inputs)

    def decode(self, tokens: torch.Tensor, settings: Mapping[str, Any]) -> str:
        """Special tokens are left out, as lmms-eval's own models do, unless the settings say otherwise."""
        skips = settings.get("skip_special_tokens", True)
        if skips == UNLESS_MARKUP:
            skips = not self.decoder.has_markup
        text: str = (
            self.processor.decode(tokens, skip_special_tokens=True).strip()
            if skips
            else self.decoder.text(tokens)
        )
        stops = (settings.get(name) or [] for name in ("until", "stop_sequences"))
        for stop in (x for given in stops for x in ([given] if isinstance(given, str) else given)):
            # lmms-eval gives every task the blank line, which would cut off any answer of two paragraphs.
            if stop and stop != "\n\n":
                text = text.partition(stop)[0]
        return text.strip()

    def labelled_inputs(self, chats: Sequence[Chat], answers: Sequence[str]) -> Any:
        """With labels on the answer alone, so that only the prompt chooses what is kept."""
        inputs = self.inputs(chats)
        tokenizer = self.processor.tokenizer
        # Tokenised after an ending like the prompt's, as a word that follows a space is another token.
        ends_in_space = tokenizer.decode(inputs["input_ids"][0, -2:])[-1:].isspace()
        ending, gap = (":\n", "") if ends_in_space else (":", " ")
        anchor = len(tokenizer.encode(ending, add_special_tokens=False))
        tails = [
            tokenizer.encode(ending + gap + x.strip(), add_special_tokens=False)[anchor:] for x in answers
        ]
        if not all(answer.strip() for answer in answers):
            raise InputError("an empty answer has no likelihood")
        width, ids = max(map(len, tails)), inputs["input_ids"]
        labels = ids.new_tensor([tail + [-100] * (width - len(tail)) for tail in tails])
        inputs["labels"] = torch.cat([torch.full_like(ids, -100), labels], dim=1)
        inputs["input_ids"] = torch.cat(
            [ids, labels.masked_fill(labels < 0, tokenizer.pad_token_id or 0)], dim=1
        )
        for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, width))
        inputs["attention_mask"] = torch.cat([inputs["attention_mask"], (labels >= 0).long()], dim=1)
        return inputs

    def likelihoods(self, chats: Sequence[Chat], answers: Sequence[str]) -> list[Likelihood]:
        if _have_unequal_videos(chats):
            return [self.likelihoods([chat], [x])[0] for chat, x in zip(chats, answers, strict=True)]
        inputs = self.labelled_inputs(chats, answers)
        if (sizing := self._sizing(inputs)) is None:
            return [self.likelihoods([chat], [x])[0] for chat, x in zip(chats, answers, strict=True)]
        arguments = for_likelihood(self.model, inputs, is_pruned=plan_of(self.model) is not None)
        with torch.no_grad():
            likelihoods = read_likelihoods(self.model(**arguments, **sizing).logits, inputs["labels"])
        if self.meter is not None:
            self.meter.note(0)
        return likelihoods


def _have_unequal_videos(chats: Sequence[Chat]) -> bool:
    """In a batch the shorter would be lengthened, and answered differently than alone."""
    return len(chats) > 1 and len({len(video.frames) for chat in chats for video in videos_in(chat)}) > 1


def for_likelihood(model: Any, inputs: Mapping[str, Any], is_pruned: bool) -> Mapping[str, Any]:
    """Labelled inputs that ask for the answer's logits alone. Those of a long prompt would take gigabytes."""
    if "logits_to_keep" not in signature(model.forward).parameters:
        return inputs
    is_answer = inputs["labels"] >= 0
    own = {
        "logits_to_keep": int(is_answer.sum(dim=1).max()) + 1,
        **({"answer_mask": is_answer} if is_pruned else {}),
    }
    return {name: value for name, value in inputs.items() if name != "labels"} | own


@contextmanager
def seeded(settings: Mapping[str, Any]) -> Iterator[None]:
    """By the task's own `seed`, if it has one. The caller's generators are left as they were."""
    with torch.random.fork_rng(enabled=settings.get("seed") is not None):
        if settings.get("seed") is not None:
            torch.manual_seed(int(settings["seed"]))
        yield


def read_likelihoods(logits: torch.Tensor, labels: torch.Tensor) -> list[Likelihood]:
    """The `logits` may be those of the last columns only."""
    results, labels = [], labels[:, -logits.shape[1] :]
    for row_logits, targets in zip(logits[:, :-1], labels[:, 1:].to(logits.device), strict=True):
        predicted, wanted = row_logits[targets >= 0].float(), targets[targets >= 0]
        loss = torch.nn.functional.cross_entropy(predicted, wanted)
        results.append((float(loss), bool((predicted.argmax(dim=1) == wanted).all())))
    return results


def generate_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {
        name: value for name, value in settings.items() if name not in NOT_FOR_GENERATE and value is not None
    }
    arguments.setdefault("max_new_tokens", settings.get("max_gen_toks", DEFAULT_NEW_TOKENS))
    temperature = arguments.get("temperature")
    arguments["do_sample"] = bool(arguments.get("do_sample", temperature)) and temperature != 0
    return {
        name: value for name, value in arguments.items() if arguments["do_sample"] or name not in SAMPLING
    }
