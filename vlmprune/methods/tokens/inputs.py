"""What a token method is given. docs/custom-methods.md has the same fields, for users."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.tokens.lazy import States


class Layout(NamedTuple):
    """Each is [N] on the CPU, so that a method can lay out its work with no wait for the device."""

    image: Tensor
    tile: Tensor  # which of the encoder's inputs each comes from, counted over all the images
    thumbnail: Tensor
    previous: Tensor
    shows: Tensor  # false for a newline or a class token


def _needing(need: str | None) -> Any:
    """A field that the host makes when it is first read, if the method has declared this need."""
    reader: cached_property[Any] = cached_property(lambda self: self._read(reader.attrname, need))
    return reader


@dataclass(frozen=True)
class ImageTokens:
    """The N image tokens of one prompt, in order, as they arrive at layer k. All on one device."""

    hidden: Tensor
    """[N, width] in float32."""
    attention: Tensor | None
    """[N]: what the prompt's last token gave each in layer k-1 (or the nearest with attention), averaged over
    heads. None when k is 0."""
    image: Tensor
    """[N]: which of the prompt's images each belongs to, from 0."""
    thumbnail: Tensor
    """[N]: true for the tokens of a tiled image's small overview."""
    cells: Tensor
    """[N, 2]: row and column in the image's grid of tokens. A thumbnail has a grid of its own."""
    boxes: Tensor
    """[N, 4]: left, top, right and bottom, as fractions of the encoder's view of the image."""
    previous: Tensor
    """[N]: the token at the same place in the frame before, or -1 if there is none."""
    count: int
    """How many will survive, for a method that chooses one at a time."""
    question: Tensor
    """[T, width] in float32: the input embeddings of the text after the last image, or else of all text."""
    cut: int = 0
    """Which of the method's cuts this is, from 0."""
    shared: dict[str, Any] = field(default_factory=dict)
    """The method's own, carried from `score` to `merge_dropped`."""
    _readers: Mapping[str, Callable[..., Any]] = field(default_factory=dict, repr=False)

    question_hidden = _needing(None)  # [T, width], as they enter layer k
    image_embeddings = _needing(None)  # `States` of all the image tokens, dropped or not, as they were input
    encoder_attention = _needing("encoder")  # [N]: from the class token, or else from all patches
    encoder_features = _needing("encoder")  # [N, any width], as the projector receives them
    encoder_keys = _needing("encoder_keys")  # [N, head_dim], averaged over heads
    class_features = _needing("class_tokens")  # [tiles, any width], or None if `project` takes none
    keys = _needing("keys")  # [N, kv_heads, head_dim] in layer k-1, after RoPE, in the model's dtype
    question_keys = _needing("keys")  # [T, kv_heads, head_dim]
    rope = _needing("keys")  # [N, head_dim]: a key of ones, turned as that layer turns each token's
    question_rope = _needing("keys")  # [T, head_dim]

    def question_attention(self, queries: slice = slice(None)) -> Tensor:
        """[heads, queries, N]: what these of the question's tokens gave each in layer k-1."""
        return self._read("question_attention", "keys", queries)

    def project(self, features: Tensor) -> Tensor:
        """[M, width]: the tokens that the model's projector makes of these `encoder_features`."""
        return self._read("project", "encoder", features)

    def final_norm(self, hidden: Tensor) -> Tensor:
        """These [M, width] states, through the norm that follows the decoder's last layer."""
        return self._read("final_norm", None, hidden)

    @cached_property
    def layout(self) -> Layout:
        if "layout" in self._readers:
            return Layout(*self._readers["layout"]())
        image, shows = self.image.cpu(), (self.boxes[:, 2] > self.boxes[:, 0]).cpu()
        return Layout(image, image, self.thumbnail.cpu(), self.previous.cpu(), shows)

    def with_states(self, states: States) -> Self:
        """The same tokens with other `hidden` states."""
        twin = copy(self)
        vars(twin)["hidden"] = states
        return twin

    def _read(self, name: str, need: str | None, *arguments: Any) -> Tensor:
        if name not in self._readers:
            remedy = f"add {need!r} to the method's needs" if need else "these tokens come from no decoder"
            raise OptionError(f"tokens.{name} was read, and is not there: {remedy}")
        value: Tensor = self._readers[name](*arguments)
        return value

    if not TYPE_CHECKING:  # or any misspelt field would pass for one

        def __getattribute__(self, name: str) -> object:
            """A field that was given as `later` is made when it is first read."""
            value, fields = object.__getattribute__(self, name), object.__getattribute__(self, "__dict__")
            if name in fields and callable(value) and name in type(self).__dataclass_fields__:
                value = fields[name] = value()
            return value

    @property
    def states(self) -> States:
        """`hidden` with no copy made, for a method that reads it a part at a time."""
        if isinstance(given := vars(self)["hidden"], States):
            return given
        return States(self.hidden, torch.arange(len(self.hidden), device=self.hidden.device))

    def __len__(self) -> int:
        given = vars(self)["hidden"]
        return len(given.places if isinstance(given, States) else self.hidden)
