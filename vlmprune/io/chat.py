"""Conversations of text, images and video, and the model inputs that they make."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmprune.errors import InputError, first_line, warn
from vlmprune.io import limits
from vlmprune.io.limits import context_length as context_length
from vlmprune.io.video import Video
from vlmprune.io.visuals import extent_of

THINKING = "enable_thinking"  # the variable by which chat templates turn it off
# What transformers and Jinja give every template, beside special tokens and the call's own arguments.
TEMPLATE_GLOBALS = (
    *("messages", "conversations", "raise_exception", "strftime_now"),
    *("range", "dict", "namespace", "lipsum", "cycler", "joiner"),
)

VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

Part = str | Image.Image | Video


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[Part, ...]


Chat = tuple[Turn, ...]


def images_in(chat: Chat) -> list[Image.Image]:
    """With a video's frames in its place."""
    return [x for turn in _as_images(chat) for x in turn.parts if isinstance(x, Image.Image)]


def videos_in(chat: Chat) -> list[Video]:
    return [part for turn in chat for part in turn.parts if isinstance(part, Video)]


def with_fewer_frames(chat: Chat, share: float) -> Chat:
    return tuple(
        Turn(turn.role, tuple(x.thinned(share) if isinstance(x, Video) else x for x in turn.parts))
        for turn in chat
    )


def without_images(chat: Chat) -> Chat:
    return tuple(
        Turn(turn.role, tuple(x for x in turn.parts if isinstance(x, str)) or ("",)) for turn in chat
    )


def takes_video(processor: Any) -> bool:
    return getattr(processor, "video_processor", None) is not None


def chat_inputs(
    processor: Any,
    config: Any,
    chats: Sequence[Chat],
    may_overrun: bool = False,
    *,
    template_options: Mapping[str, Any] | None = None,
) -> Any:
    """A left-padded batch that asks for the assistant's turn.

    `template_options` are variables of the chat template, such as `enable_thinking`.
    """
    overrun = limits.MAX_OVERRUN if may_overrun else 1
    if not takes_video(processor) or _would_lose_images(processor, chats):
        chats = [_as_images(chat) for chat in chats]
    texts = [_checked_prompt(processor, config, chat, template_options or {}, overrun) for chat in chats]
    bos = processor.tokenizer.bos_token
    try:
        inputs = processor(
            text=texts,
            **_visuals(processor, chats),
            add_special_tokens=not (bos and texts[0].startswith(bos)),
            padding=len(chats) > 1,
            padding_side="left",
            return_tensors="pt",
        )
    except ValueError as error:
        raise InputError(f"the model's processor refuses this input: {error}") from error
    inputs.pop("video_metadata", None)
    tokens, limit = inputs["input_ids"].shape[1], context_length(config.text_config)
    if tokens > limit:
        problem = limits.overflow(f"{tokens:,}", limit)
        if tokens > overrun * limit:
            raise InputError(f"{problem}: {limits.SHORTEN}")
        warn(f"{problem}, so its answer may be poor")
    return inputs


def with_other_ending(processor: Any, config: Any, inputs: Any, chat: Chat, other: Chat) -> Any:
    """The inputs for `other`, which differs from the `chat` of these `inputs` only in its last text.

    The images are not processed again, unless the template puts that text before them.
    """
    prompts = _prompt(processor, chat, {}), _checked_prompt(processor, config, other, {})
    old, new = (processor.tokenizer.encode(x, add_special_tokens=False) for x in prompts)
    shared = next(
        (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new))
    )
    ids, ending = inputs["input_ids"], new[shared:]
    start = ids.shape[1] - len(old[shared:])
    is_too_long = start + len(ending) > context_length(config.text_config)
    if is_too_long or ids[0, start:].tolist() != old[shared:] or config.image_token_id in old[shared:]:
        return chat_inputs(processor, config, [other])
    own = {"input_ids": torch.cat([ids[:, :start], ids.new_tensor([ending])], dim=1)}
    for name, fill in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
        if name in inputs:
            own[name] = torch.nn.functional.pad(inputs[name][:, :start], (0, len(ending)), value=fill)
    return type(inputs)({**inputs, **own})


def _checked_prompt(
    processor: Any, config: Any, chat: Chat, options: Mapping[str, Any], overrun: int = 1
) -> str:
    """The chat as its template writes it. Each check bounds the work of the step that follows it."""
    limits.check_part_count(sum(max(1, len(turn.parts)) for turn in chat))
    written = (*chat, Turn("user", (str(options),))) if options else chat  # a template may write its options
    parts = [part for turn in written for part in turn.parts]
    limits.check_text_length(sum(len(x) for x in parts if isinstance(x, str)), config, overrun)
    check_text(processor, [written])
    prompt = _prompt(processor, chat, options)
    limits.check_text_length(len(prompt), config, overrun)
    extents = [extent_of(x) for x in parts if not isinstance(x, str)]
    limits.check_context(processor, config, extents, prompt, overrun)
    return prompt


def _prompt(processor: Any, chat: Chat, options: Mapping[str, Any]) -> str:
    variables = _template_variables(processor, options)
    try:
        return processor.apply_chat_template(_messages(chat), add_generation_prompt=True, **variables)
    except Exception as error:  # A template is a program, so besides refusing it can fail in any way.
        raise InputError(f"the model's chat template refuses this input: {first_line(error)}") from error


def _template_variables(processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the template does not mention are left out, as transformers would pass them elsewhere."""
    if options:
        tokenizer = processor.tokenizer
        reserved = {*TEMPLATE_GLOBALS, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map}
        for kind in (*type(processor).__mro__, type(tokenizer)):
            if method := getattr(kind, "apply_chat_template", None):
                reserved.update(inspect.signature(method).parameters)
        if name := next((x for x in options if x in reserved), None):
            raise InputError(f"{name} cannot be set as an option of the chat template: it is reserved")
    mentioned = set(re.findall(r"\w+", str(processor.chat_template)))
    # A model that thinks first would spend a short answer's tokens before it began.
    return {name: value for name, value in {THINKING: False, **options}.items() if name in mentioned}


def placed(inputs: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Only pixels take the model's dtype: a video's timing would be rounded."""
    inputs.update({name: x.to(dtype) for name, x in inputs.items() if name.startswith("pixel_values")})
    return inputs.to(device)


def _would_lose_images(processor: Any, chats: Sequence[Chat]) -> bool:
    """Some processors return frames under the name of images, in place of them, or give both one token."""
    has_images = any(isinstance(x, Image.Image) for chat in chats for turn in chat for x in turn.parts)
    shares_a_token = hasattr(processor, "video_start_id")  # only a marker sets its frames apart
    return has_images and (shares_a_token or "pixel_values" in processor.video_processor.model_input_names)


def check_text(processor: Any, chats: Sequence[Chat]) -> None:
    owners, names = (processor, processor.tokenizer), ("image_token", "video_token")
    marks = {str(mark) for owner in owners for name in names if (mark := getattr(owner, name, None))}
    for text in (x for chat in chats for turn in chat for x in turn.parts if isinstance(x, str)):
        if mark := next((mark for mark in marks if mark in text), None):
            raise InputError(f"remove {mark} from the prompt: images are placed for you")


def _as_images(chat: Chat) -> Chat:
    def flattened(parts: tuple[Part, ...]) -> tuple[Part, ...]:
        return tuple(x for part in parts for x in (part.frames if isinstance(part, Video) else [part]))

    return tuple(Turn(turn.role, flattened(turn.parts)) for turn in chat)


def _visuals(processor: Any, chats: Sequence[Chat]) -> dict[str, Any]:
    parts = [[part for turn in chat for part in turn.parts] for chat in chats]
    images = [[x for x in row if isinstance(x, Image.Image)] for row in parts]
    visuals: dict[str, Any] = {"images": images} if any(images) else {}
    if videos := [x for row in parts for x in row if isinstance(x, Video)]:
        settings = processor.video_processor
        # Encoders either take frames in pairs, or stack their videos, which must then be equally long.
        least = getattr(settings, "temporal_patch_size", None) or max(len(video.frames) for video in videos)
        videos = [video.lengthened(least) for video in videos]
        stacked = (_stacked(video, settings) for video in videos)
        visuals["videos"] = [[next(stacked) for x in row if isinstance(x, Video)] for row in parts]
        visuals |= {"video_metadata": [video.metadata() for video in videos], "do_sample_frames": False}
    return visuals


def _stacked(video: Video, video_processor: Any) -> np.ndarray:
    size = limits.frame_size_for(video_processor, *video.frames[0].size)
    return np.stack([np.asarray(frame.resize(size)) for frame in video.frames])


def _messages(chat: Chat) -> list[dict[str, Any]]:
    def content(part: Part) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "video" if isinstance(part, Video) else "image"}

    return [{"role": turn.role, "content": [content(part) for part in turn.parts]} for turn in chat]
