"""From the body of a chat completion to a conversation. What would be ignored or misread is refused."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from vlmprune.errors import InputError
from vlmprune.io.chat import Chat, Part, Turn
from vlmprune.io.visuals import check_image_count
from vlmprune.serving.local.media import Media

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# Each with the values that ask for nothing. transformers' server would ignore most, and hand the last two
# to `generate` and the processor, through which a client could name the server's files.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tools": ([],),
    "functions": ([],),
    "audio": (),
    "reasoning_effort": ("none",),
    "web_search_options": (),
    "generation_config": (),
    "chat_template_kwargs": ({},),
}
RANGES = {"temperature": (0, 2), "top_p": (0, 1), "frequency_penalty": (0, 2)}
COUNTS = {"max_tokens": 1, "max_completion_tokens": 1, "seed": 0}


def check_settings(body: Mapping[str, Any]) -> None:
    for name, value in body.items():
        if value is None:
            continue
        if name in UNSUPPORTED and value not in UNSUPPORTED[name]:
            raise InputError(f"this server does not support {name}")
        if name in RANGES and not (
            isinstance(value, Real) and RANGES[name][0] <= float(value) <= RANGES[name][1]
        ):
            raise InputError(f"{name} must be a number from {RANGES[name][0]} to {RANGES[name][1]}")
        if name in COUNTS and not (isinstance(value, int) and COUNTS[name] <= value < 2**63):
            raise InputError(f"{name} must be a whole number of {COUNTS[name]} or more")
        if name in ("stream_options", "logit_bias") and not isinstance(value, dict):
            raise InputError(f"{name} must be an object")
        if name == "stop" and not all(
            isinstance(x, str) and x for x in (value if isinstance(value, list) else [value])
        ):
            raise InputError("stop must be a string or a list of strings, none of them empty")


def read_chat(messages: object, media: Media) -> Chat:
    if not isinstance(messages, list) or not messages:
        raise InputError("messages must be a list of one message or more")
    turns, visuals = [], 0
    for number, message in enumerate(messages):
        where = f"messages[{number}]"
        if not isinstance(message, dict) or str(message.get("role")) not in ROLES:
            raise InputError(f"{where} must have a role: {', '.join(ROLES)}")
        parts = []
        for part in _parts(message.get("content"), where, media):
            parts.append(part)
            visuals += not isinstance(part, str)
            check_image_count(visuals, f"the messages hold at least {visuals} images")
        turns.append(Turn(ROLES[message["role"]], tuple(parts)))
    return tuple(turns)


def _parts(content: object, where: str, media: Media) -> Iterator[Part]:
    content = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(content, list) or not content:
        raise InputError(f"{where}.content must be a string or a list of parts")
    for number, part in enumerate(content):
        title = f"{where}.content[{number}]"
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "image_url", "video_url"):
            raise InputError(f"{title} must have a type: text, image_url or video_url")
        value = part.get(kind)
        value = value.get("url") if kind != "text" and isinstance(value, dict) else value
        if not isinstance(value, str):
            raise InputError(f"{title} must have a string in {kind}{'' if kind == 'text' else '.url'}")
        if kind == "text" and any("\ud800" <= x <= "\udfff" for x in value):
            raise InputError(f"{title} is not valid Unicode")
        yield from [value] if kind == "text" else media.open(value, title, kind == "video_url")
