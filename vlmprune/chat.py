"""Conversations of text and pictures, and the model inputs that they make."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from vlmprune.errors import InputError


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[str | Image.Image, ...]


Chat = tuple[Turn, ...]


def pictures_in(chat: Chat) -> list[Image.Image]:
    return [part for turn in chat for part in turn.parts if not isinstance(part, str)]


def without_pictures(chat: Chat) -> Chat:
    return tuple(
        Turn(turn.role, tuple(x for x in turn.parts if isinstance(x, str)) or ("",)) for turn in chat
    )


def chat_inputs(processor: Any, config: Any, chats: Sequence[Chat]) -> Any:
    """A left-padded batch that asks for the assistant's turn."""
    texts = [processor.apply_chat_template(_messages(chat), add_generation_prompt=True) for chat in chats]
    pictures = [pictures_in(chat) for chat in chats]
    bos = processor.tokenizer.bos_token
    inputs = processor(
        text=texts,
        images=pictures if any(pictures) else None,
        add_special_tokens=not (bos and texts[0].startswith(bos)),
        padding=len(chats) > 1,
        padding_side="left",
        return_tensors="pt",
    )
    tokens, limit = inputs["input_ids"].shape[1], config.text_config.max_position_embeddings
    if tokens > limit:
        raise InputError(
            f"the prompt and its pictures make {tokens:,} tokens, and the model's limit is {limit:,}: "
            "use fewer or smaller pictures, or less text"
        )
    return inputs


def _messages(chat: Chat) -> list[dict[str, Any]]:
    def content(part: str | Image.Image) -> dict[str, str]:
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}

    return [{"role": turn.role, "content": [content(part) for part in turn.parts]} for turn in chat]
