"""Turning lmms-eval's requests into conversations."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image

from vlmprune.errors import OptionError, UnsupportedError
from vlmprune.io.chat import VICUNA_SYSTEM, Chat, Part, Turn
from vlmprune.io.video import DEFAULT_FRAMES, Video
from vlmprune.io.visuals import VisualFile
from vlmprune.measure.responder import Responder

MARKS = re.compile("<image>|<video>")
MAX_ROUNDS = 100
LLAMA_2 = "llava_llama_2"  # a conversation template of the llava package
SYSTEM_PROMPTS = {
    "vicuna": VICUNA_SYSTEM,
    LLAMA_2: "You are a helpful language and vision assistant. You are able to understand the visual content "
    "that the user provides, and assist the user with a variety of tasks using natural language.",
}
LLAVA_PROCESSORS = ("OriginalProcessor", "LlavaProcessor", "LlavaNextProcessor")


@dataclass(frozen=True)
class Prompting:
    """How requests become conversations."""

    frames: int = DEFAULT_FRAMES
    system: str | None = None
    doc_to_text: bool = False  # even where a task has messages of its own
    is_llama_2: bool = False  # whether Llama 2's conversation format replaces the model's chat template

    @classmethod
    def of(cls, frames: int, system: str | None, doc_to_text: bool) -> "Prompting":
        return cls(frames, system and SYSTEM_PROMPTS.get(system, system), doc_to_text, system == LLAMA_2)

    def templated(self, processor: Any) -> Any:
        """Return the processor, or a copy of it that writes conversations in Llama 2's format."""
        if not self.is_llama_2:
            return processor
        if type(processor).__name__ not in LLAVA_PROCESSORS:
            raise OptionError(
                f"the system prompt {LLAMA_2} is a template for LLaVA-1.5 and LLaVA-NeXT: "
                'for the template of this model, give an empty one, as in --system-prompt ""'
            )
        processor = copy.copy(processor)
        # Stored answers are keyed by `chat_template`, so those of the two templates stay apart.
        processor.chat_template, processor.apply_chat_template = LLAMA_2, _llama_2_prompt
        return processor

    def introduced(self, chat: Chat) -> Chat:
        """A task's own system prompt comes first."""
        if not self.system or any(turn.role == "system" for turn in chat):
            return chat
        return (Turn("system", (self.system,)), *chat)


def _llama_2_prompt(messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool) -> str:
    """Images stay where they are in the text, and no newline is added after them."""
    prompt = system = ""
    for message in messages:
        text = "".join(part.get("text", "<image>") for part in message["content"])
        if message["role"] == "system":
            system = f"<<SYS>>\n{text}\n<</SYS>>\n\n"
        elif message["role"] == "assistant":
            prompt += f" {text} </s><s>"
        else:
            prompt, system = f"{prompt}[INST] {system}{text} [/INST]", ""
    return prompt


@dataclass
class Question:
    """One lmms-eval request. Its images are opened only when `chat` is first read."""

    instance: Any
    datasets: Mapping[str, Any]
    prompting: Prompting = Prompting()

    @property
    def frames(self) -> int:
        return self.prompting.frames

    @cached_property
    def doc(self) -> Any:
        doc_id, task, split = self.instance.args[-3:]
        return self.datasets[task][split][doc_id]

    @property
    def _is_chat_form(self) -> bool:
        return self.instance.request_type != "loglikelihood" and callable(self.instance.args[1])

    @property
    def task(self) -> Any:
        """The task that made the request, found through the method of its own that it put there."""
        return getattr(self.instance.args[1 if self._is_chat_form else 2], "__self__", None)

    @property
    def settings(self) -> Mapping[str, Any]:
        settings: Mapping[str, Any] = self.instance.args[2 if self._is_chat_form else 1]
        return settings

    @property
    def continuation(self) -> str:
        target = self.instance.args[1]
        return str(target(self.doc) if callable(target) else target)

    def _messages_source(self) -> Callable[..., Any] | None:
        """A task's own way to interleave text and images, if it has one."""
        if self._is_chat_form:
            source: Callable[..., Any] = self.instance.args[1]
            return source
        function = getattr(getattr(self.task, "config", None), "doc_to_messages", None)
        if (
            self.instance.request_type == "loglikelihood"
            or self.prompting.doc_to_text
            or not callable(function)
        ):
            return None
        parameters = inspect.signature(function).parameters
        takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        specific = self.task.lmms_eval_specific_kwargs

        def call(doc: Any, **round_state: Any) -> Any:
            offered = {**({} if specific is None else {"lmms_eval_specific_kwargs": specific}), **round_state}
            return function(doc, **{k: v for k, v in offered.items() if takes_any or k in parameters})

        return call

    @cached_property
    def chat(self) -> Chat:
        if source := self._messages_source():
            return self.prompting.introduced(_from_messages(source(self.doc), self.frames))
        context, _, visuals = self.instance.args[:3]
        turn = user_turn(context, visuals(self.doc) if callable(visuals) else None, self.frames)
        return self.prompting.introduced((turn,))

    def all_rounds(self, responder: Responder) -> list[str]:
        """Each round's prompt comes whole from the task, given the answers so far."""
        answers: list[str] = []
        chat, carried = self.chat, None
        while len(answers) < MAX_ROUNDS:
            answers += responder.generate([self.prompting.introduced(chat)], self.settings)
            state = {
                "round_idx": len(answers),
                "previous_output": list(answers),
                "previous_round_info": carried,
            }
            if source := self._messages_source():
                payload = source(self.doc, **state)
                if not isinstance(payload, tuple) or payload[1]:
                    return answers
                chat, carried = _from_messages(payload[0], self.frames), payload[3]
            else:
                visuals, text, finished, _, carried = self.instance.args[3](self.doc, **state)
                if finished:
                    return answers
                chat = (user_turn(text, visuals, self.frames),)
        raise UnsupportedError(f"task {self.instance.task_name} asked for more than {MAX_ROUNDS} rounds")


def respond(questions: Sequence[Question], responder: Responder) -> list[Any]:
    """The responses to a batch of questions of one type and, if generated, one setting."""
    kind = questions[0].instance.request_type
    if kind == "generate_until":
        return responder.generate([question.chat for question in questions], questions[0].settings)
    if kind == "loglikelihood":
        return responder.likelihoods([x.chat for x in questions], [x.continuation for x in questions])
    if kind == "generate_until_multi_round":
        return [question.all_rounds(responder) for question in questions]
    raise UnsupportedError(f"requests of type {kind} are not supported")


def _visuals(visual: Any, frames: int) -> Sequence[Part]:
    if isinstance(visual, Image.Image):
        return [visual if visual.mode == "RGB" else visual.convert("RGB")]
    if isinstance(visual, str | Video):
        # A benchmark's item is answered however many pixels its files hold together.
        return VisualFile(visual, frames).decode() if isinstance(visual, str) else [visual]
    raise UnsupportedError(
        f"only images and video files are supported, and this task gives a {type(visual).__name__}"
    )


def user_turn(text: str, visuals: Sequence[Any] | None, frames: int) -> Turn:
    """Images stand where the text marks each of them, and else before it."""
    images, pieces = [x for visual in visuals or [] for x in _visuals(visual, frames)], MARKS.split(text)
    if len(pieces) != len(images) + 1:
        return Turn("user", (*images, "".join(pieces)))
    interleaved = [pieces[0], *(part for pair in zip(images, pieces[1:], strict=True) for part in pair)]
    return Turn("user", tuple(part for part in interleaved if not isinstance(part, str) or part) or ("",))


def _from_messages(messages: Sequence[Mapping[str, Any]], frames: int) -> Chat:
    def parts(content: Any) -> Iterator[Part]:
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if part["type"] == "text":
                yield MARKS.sub("", part["text"])
            elif part["type"] in ("image", "video"):
                yield from _visuals(part["url"], frames)
            else:
                raise UnsupportedError(
                    f"only images and video files are supported, and this task gives {part['type']}"
                )

    return tuple(Turn(message["role"], tuple(parts(message["content"]))) for message in messages)
