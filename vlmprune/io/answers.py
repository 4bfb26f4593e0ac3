"""From the tokens that a model wrote to the text of its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

FLAGS = {
    "truncated": "was cut at --max-new-tokens, or at the end of the model's context",
    "loop": "was stopped because it kept repeating itself (--allow-loops lets it go on)",
    "blank": "is about a page with nothing on it, so any text that it quotes is invented",
    "unmatched": "has a passage that the page's text layer lacks, or leaves out one that it has",
}
# The markers that thinking models put around their reasoning.
REASONING_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))
PROMPT_TAIL = 8  # tokens at the end of a prompt, in which a chat template may open the reasoning


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str
    tokens: tuple[int, ...]  # with the end token, if there was one
    flags: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "answer": self.text,
            **({"reasoning": self.reasoning} if self.reasoning else {}),
            "flags": list(self.flags),
            "truncated": "truncated" in self.flags,
            "answer_tokens": len(self.tokens),
        }


def end_tokens(tokenizer: Any, generation_config: Any) -> list[int]:
    """Every token that the generation config or the tokenizer names as the end of a text or of a turn."""
    own = generation_config.eos_token_id
    named = [getattr(tokenizer, f"{name}_token_id", None) for name in ("eos", "eot")]
    found = [*(own if isinstance(own, list | tuple) else [own]), *named]
    return [token for token in dict.fromkeys(found) if token is not None]


class Decoder:
    """A document model's markup is made of special tokens, which `skip_special_tokens` would delete."""

    def __init__(self, processor: Any, generation_config: Any, keeps_tags: bool | None = None) -> None:
        """By default, special tokens are kept if the tokenizer has closing tags among them."""
        self.processor, tokenizer = processor, processor.tokenizer
        self.ends = end_tokens(tokenizer, generation_config)
        added, template = tokenizer.added_tokens_decoder, str(processor.chat_template)
        known = {x.content for x in added.values()}
        pairs = (pair for pair in REASONING_MARKERS if pair[1] in known or pair[1] in template)
        self.markers: tuple[str, ...] = next(pairs, ())
        special = {i: x.content for i, x in added.items() if x.special and x.content not in self.markers}
        roles = {str(x) for x in tokenizer.special_tokens_map.values() if not isinstance(x, list)}
        controls = {i for i, text in special.items() if text in roles or text in template} | set(self.ends)
        self.has_markup = any(text.startswith("</") for i, text in special.items() if i not in controls)
        self.keeps_tags = self.has_markup if keeps_tags is None else keeps_tags
        self.hidden = controls if self.keeps_tags else controls | special.keys()

    def text(self, tokens: Any) -> str:
        """Of the new tokens, as a list or a tensor. The chat's own control tokens are always left out."""
        return self.spelled(
            [i for i in _as_list(tokens)[: self.length(tokens)] if i not in self.hidden]
        ).strip()

    def spelled(self, tokens: Sequence[int]) -> str:
        """The text of all these tokens, special or not."""
        return str(self.processor.decode(tokens, skip_special_tokens=False))

    def opens_reasoning(self, prompt: Any) -> bool:
        """Whether the chat template has opened the reasoning at the end of this prompt."""
        return bool(self.markers) and self.spelled(prompt[-PROMPT_TAIL:]).rstrip().endswith(self.markers[0])

    def split(self, tokens: Any, prompt: Any) -> tuple[str, str]:
        """The reasoning and the answer. The reasoning may have been opened at the end of the `prompt`."""
        text = self.text(tokens)
        if not self.markers:
            return "", text
        opening, closing = self.markers
        if not self.opens_reasoning(prompt) and not text.startswith(opening):
            return "", text
        reasoning, _, answer = text.removeprefix(opening).partition(closing)
        return reasoning.strip(), answer.strip()

    def length(self, tokens: Any) -> int:
        """With the token that ends the answer, and without a batch's padding after it."""
        ids = _as_list(tokens)
        return next((n for n, token in enumerate(ids, 1) if token in self.ends), len(ids))

    def was_cut(self, tokens: Any) -> bool:
        return set(self.ends).isdisjoint(_as_list(tokens))


def _as_list(tokens: Any) -> list[int]:
    return list(tokens) if isinstance(tokens, Sequence) else tokens.tolist()
