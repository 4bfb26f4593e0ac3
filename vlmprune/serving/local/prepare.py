"""From a request to a job for the model, in two steps: a quick check of sizes, and then the decoding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from vlmprune.engine.drafting.predictions import LONGEST_PREDICTION
from vlmprune.errors import InputError, collecting_warnings
from vlmprune.io.answers import Decoder
from vlmprune.io.chat import THINKING, Chat, Part, Turn, chat_inputs
from vlmprune.io.limits import check_part_count, check_text_length, context_length
from vlmprune.io.schema import MAX_SCHEMA_BYTES, Schema
from vlmprune.measure.keys import digest
from vlmprune.serving.local.job import Job
from vlmprune.serving.local.media import Attachment, Media, Opened, Uploads
from vlmprune.serving.local.protocol import (
    BadField,
    ChatRequest,
    FilePart,
    ImagePart,
    TextPart,
    VideoPart,
    read_request,
)
from vlmprune.serving.local.reuse import PromptKey
from vlmprune.serving.local.runner import Runner
from vlmprune.serving.local.sampling import sampling_settings, token_biases

LOW_DETAIL_PIXELS = 512  # the longest edge of an image with "detail": "low", as in OpenAI's API


class Checked(NamedTuple):
    request: ChatRequest
    uploads: Uploads


@dataclass
class Preparer:
    runner: Runner
    media: Media
    model_name: str

    def __post_init__(self) -> None:
        model, processor = self.runner.model, self.runner.processor
        self.config = model.config
        # By `skip_special_tokens`. If a request leaves it out, a page reader's markup is kept.
        self.decoders = {
            skips: Decoder(processor, model.generation_config, None if skips is None else not skips)
            for skips in (None, True, False)
        }

    def check(self, body: bytearray) -> Checked:
        """Refuse what is past a limit, without decoding an image or tokenising a text."""
        request = read_request(body)
        body.clear()
        if request.model not in (None, self.model_name):
            raise BadField("model", f"this server is pinned to {self.model_name}, and serves no other model")
        parts = [part for message in request.messages for part in message.content]
        check_part_count(len(parts))
        check_text_length(sum(len(x.text) for x in parts if isinstance(x, TextPart)), self.config)
        if request.prediction and sum(len(x.text) for x in request.prediction.content) > LONGEST_PREDICTION:
            raise BadField("prediction", f"it may have {LONGEST_PREDICTION:,} characters at most")
        return Checked(
            request, self.media.receive([*_attachments(request)], self.runner.processor, self.config)
        )

    def job(self, checked: Checked, name: str, api_key: str) -> Job:
        request, runner = checked.request, self.runner
        biases, schema = token_biases(request, runner.family.vocabulary_size), self._schema(request)
        options = {THINKING: False} if request.reasoning_effort else {}
        with collecting_warnings() as warnings:
            opened = checked.uploads.decode()
            inputs = chat_inputs(
                runner.processor,
                self.config,
                [_chat(request, iter(opened))],
                template_options=(request.chat_template_kwargs or {}) | options,
            )
        if (room := context_length(self.config.text_config) - inputs["input_ids"].shape[1]) < 1:
            raise InputError("the prompt fills the model's context, and leaves no room for an answer")
        predicted = "\n".join(x.text for x in opened if x.text)[:LONGEST_PREDICTION]
        if request.prediction is not None:
            predicted = "".join(x.text for x in request.prediction.content)
        return Job(
            name=name,
            request=request.model_copy(update={"messages": [], "prediction": None}),
            inputs=inputs,
            key=PromptKey.of(runner.family, inputs, digest(api_key, request.cache_salt)),
            limit=min(room, request.max_completion_tokens or request.max_tokens or room),
            decoder=self.decoders[request.skip_special_tokens],
            sampling=sampling_settings(request, runner.model.generation_config),
            biases=biases,
            schema=schema,
            prediction=runner.processor.tokenizer.encode(predicted, add_special_tokens=False, verbose=False),
            drafters=runner.batcher.drafters(predicted or None, request.n or 1),
            notes=warnings,
        )

    def _schema(self, request: ChatRequest) -> Schema | None:
        given = request.response_format
        if given is None or given.type == "text":
            return None
        if (request.chat_template_kwargs or {}).get(THINKING) and self.decoders[None].markers:
            raise BadField(
                "response_format",
                f"it cannot be combined with {THINKING}, because a schema applies from the first token",
            )
        if len(given.model_dump_json()) > MAX_SCHEMA_BYTES:
            raise BadField("response_format", f"the schema is larger than {MAX_SCHEMA_BYTES:,} bytes")
        self.runner.schema_tokenizer  # noqa: B018  # made here once, so that the batch does not wait for it
        definition: Any = {"type": "object"} if given.json_schema is None else given.json_schema.definition
        return Schema.of(definition, "the schema in response_format")


def _attachments(request: ChatRequest) -> Iterator[Attachment]:
    for i, message in enumerate(request.messages):
        for j, part in enumerate(message.content):
            title = f"messages[{i}].content[{j}]"
            if isinstance(part, ImagePart):
                yield Attachment(part.image_url.url, title, is_video=False)
            elif isinstance(part, VideoPart):
                yield Attachment(part.video_url.url, title, is_video=True)
            elif isinstance(part, FilePart):
                data = part.file.file_data
                yield Attachment(data if data.startswith("data:") else f"data:,{data}", title, is_video=False)


def _chat(request: ChatRequest, opened: Iterator[Opened]) -> Chat:
    def parts(part: Any) -> list[Part]:
        if isinstance(part, TextPart):
            return [part.text]
        visuals = next(opened).visuals
        if isinstance(part, ImagePart) and part.image_url.detail == "low":
            for image in (x for x in visuals if isinstance(x, Image.Image)):
                image.thumbnail((LOW_DETAIL_PIXELS, LOW_DETAIL_PIXELS))
        return [*visuals]

    return tuple(
        Turn(
            "system" if x.role == "developer" else x.role, tuple(y for part in x.content for y in parts(part))
        )
        for x in request.messages
    )
