"""Constraining an answer to a JSON Schema, with llguidance."""

import json
import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer
from torch import Tensor

from vlmprune.errors import InputError, first_line

MAX_SCHEMA_BYTES = 1_000_000
# One layout, so that the model cannot spend its answer on whitespace, and more tokens are forced.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": False}
# Small models can go on writing digits for ever. A double holds 17, so a number is ended at 20 characters.
LONG_NUMBER, STRING = re.compile(rb"[\d.eE+-]{20}$"), re.compile(rb'"(?:[^"\\]|\\.)*"')
# With any of these, an object may need keys that its `properties` do not list.
OPEN_ENDED = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}


@dataclass(frozen=True)
class Schema:
    definition: dict[str, Any]
    grammar: str

    @classmethod
    def read(cls, path: Path) -> "Schema":
        try:
            with path.open("rb") as file:
                content = file.read(MAX_SCHEMA_BYTES + 1)
            if len(content) > MAX_SCHEMA_BYTES:
                raise InputError(f"the schema {path} is too large: the limit is {MAX_SCHEMA_BYTES:,} bytes")
            definition = json.loads(content)
        except OSError as error:
            raise InputError(f"cannot open the schema {path}: {error.strerror}") from None
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"the schema {path} is not JSON: {first_line(error)}") from None
        return cls.of(definition, f"the schema {path}")

    @classmethod
    def of(cls, definition: Any, name: str = "the schema") -> "Schema":
        if not isinstance(definition, dict):
            raise InputError(f"{name} must be a JSON object")
        try:
            closed = definition if _combines_objects(definition) else _closed(definition)
            grammar = LLMatcher.grammar_from_json_schema(closed, overrides=LAYOUT)
            problem = LLMatcher.validate_grammar(grammar)
        except (ValueError, TypeError, RecursionError) as error:
            problem = str(error)
        if problem:
            raise InputError(f"{name} cannot be enforced: {problem.strip().splitlines()[0]}")
        return cls(definition, grammar)


def _combines_objects(schema: Any) -> bool:
    """Whether an object's fields may be listed in several places, none of which can then be closed."""
    if not isinstance(schema, dict):
        return isinstance(schema, list) and any(map(_combines_objects, schema))
    has_two_lists = "properties" in schema and not {"$ref", "anyOf", "oneOf"}.isdisjoint(schema)
    return "allOf" in schema or has_two_lists or any(map(_combines_objects, schema.values()))


def _closed(schema: Any) -> Any:
    """A narrower schema, whose objects take no keys but their own. A model would otherwise invent more."""
    if not isinstance(schema, dict):
        return schema
    schema = {name: _closed(value) if name == "items" else value for name, value in schema.items()}
    for name in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(name), dict):
            schema[name] = {key: _closed(value) for key, value in schema[name].items()}
    own = schema.get("properties")
    if own and OPEN_ENDED.isdisjoint(schema) and all(key in own for key in schema.get("required", ())):
        schema["additionalProperties"] = False
    return schema


def schema_tokenizer(tokenizer: Any, vocabulary_size: int, ends: Sequence[int]) -> LLTokenizer:
    """This takes about a second, so it is made once for a model."""
    try:
        own = from_tokenizer(tokenizer, max(vocabulary_size, len(tokenizer)), list(ends) or None)
    except ValueError as error:
        raise InputError(
            f"a schema cannot be enforced with this model's tokenizer: {first_line(error)}"
        ) from None
    return LLTokenizer(TokenizerWrapper(_PlainText(own)), eos_token=own.eos_tokens)


class _PlainText:
    """The same tokenizer, but text that a schema forces stays text even where it spells a special token."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, tokenizer.eos_token, None
        self.tokens = [tokenizer.decode_bytes([x]) for x in range(tokenizer.vocab_size)]
        self.special_token_ids = [x for x in range(tokenizer.vocab_size) if tokenizer.is_special_token(x)]

    def __call__(self, text: bytes) -> list[int]:
        tokens, special = self._tokenizer.tokenize_bytes(text), self._tokenizer.is_special_token
        if not any(map(special, tokens)):
            return tokens
        return [x for byte in text for x in self._tokenizer.tokenize_bytes(bytes([byte]))]


def parsed(answer: str) -> dict[str, Any]:
    """The `data` field for a finished answer. A number that no program could read back gives none."""

    def finite(text: str) -> float:
        if not math.isfinite(number := float(text)):
            raise ValueError(text)
        return number

    try:
        return {"data": json.loads(answer, parse_float=finite)}
    except ValueError:
        return {}


class Constraint:
    """A logits processor that allows only the tokens with which each row can still match the schema."""

    def __init__(
        self,
        schema: Schema,
        tokenizer: LLTokenizer,
        rows: int,
        prompt_width: int,
        stopped: Container[int] = (),
    ) -> None:
        """`stopped` comes to hold the rows that were cut short, which then get only padding."""
        self._stopped = stopped
        self._matchers = [LLMatcher(tokenizer, schema.grammar, log_level=0) for _ in range(rows)]
        self._width, self._consumed = prompt_width, [0] * rows
        self._tokenizer, self._written = tokenizer, [b""] * rows

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        masks = []
        for row, start in enumerate(self._consumed):
            matcher = self._after(row, input_ids[row, self._width + start :].tolist())
            masks.append(torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8))
            written = self._written[row]
            if LONG_NUMBER.search(written[-20:]) and b'"' not in STRING.sub(b"", written):
                self._end_number(masks[-1])
            if matcher.is_error():
                raise InputError(f"the schema could not be followed: {matcher.get_error().splitlines()[0]}")
        return scores.masked_fill(torch.stack(masks)[:, : scores.shape[1]].to(scores.device) == 0, -math.inf)

    def _end_number(self, mask: Tensor) -> None:
        allowed = mask.nonzero()[:, 0].tolist()
        digits = [x for x in allowed if self._tokenizer.decode_bytes([x])[:1].isdigit()]
        if len(digits) < len(allowed):  # otherwise the schema needs more digits
            mask[digits] = 0

    def forced_tokens(self, row: int, answer: Sequence[int]) -> list[int]:
        """The tokens that must come next. The engine takes them as drafts."""
        matcher = self._after(row, answer[self._consumed[row] :])
        return [] if matcher.is_stopped() or row in self._stopped else matcher.compute_ff_tokens()

    def _after(self, row: int, new: Sequence[int]) -> LLMatcher:
        matcher = self._matchers[row]
        self._consumed[row] += len(new)
        for token in new:
            if not matcher.is_stopped() and row not in self._stopped:
                matcher.consume_token(token)
                self._written[row] += self._tokenizer.decode_bytes([token])
        return matcher
