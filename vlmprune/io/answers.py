"""From the tokens that a model wrote to the text of its answer."""

from collections.abc import Sequence
from typing import Any


class Decoder:
    """A document model's markup is made of special tokens, which `skip_special_tokens` would delete."""

    def __init__(self, processor: Any, generation_config: Any, keeps_tags: bool | None = None) -> None:
        """By default, special tokens are kept if the tokenizer has closing tags among them."""
        self.processor, tokenizer = processor, processor.tokenizer
        ends = generation_config.eos_token_id
        self._ends = set(ends if isinstance(ends, list | tuple) else [ends])
        special = {i: x.content for i, x in tokenizer.added_tokens_decoder.items() if x.special}
        roles = {str(x) for x in tokenizer.special_tokens_map.values() if not isinstance(x, list)}
        template = str(processor.chat_template)
        self._controls = {i for i, text in special.items() if text in roles or text in template} | self._ends
        self.has_markup = any(text.startswith("</") for i, text in special.items() if i not in self._controls)
        self.keeps_tags = self.has_markup if keeps_tags is None else keeps_tags

    def text(self, tokens: Any) -> str:
        """Of the new tokens, as a list or a tensor. The chat's own control tokens are always left out."""
        ids = _as_list(tokens)[: self.length(tokens)]
        kept = [i for i in ids if i not in self._controls] if self.keeps_tags else ids
        return str(self.processor.decode(kept, skip_special_tokens=not self.keeps_tags)).strip()

    def length(self, tokens: Any) -> int:
        """With the token that ends the answer, and without a batch's padding after it."""
        ids = _as_list(tokens)
        return next((n for n, token in enumerate(ids, 1) if token in self._ends), len(ids))

    def was_cut(self, tokens: Any) -> bool:
        return self._ends.isdisjoint(_as_list(tokens))


def _as_list(tokens: Any) -> list[int]:
    return list(tokens) if isinstance(tokens, Sequence) else tokens.tolist()
