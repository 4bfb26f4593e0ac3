"""The inputs of a token method."""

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
    """Where the tokens lie. Each field is [N] and on the CPU, so reading it never waits for the device."""

    image: Tensor
    tile: Tensor  # which of the encoder's inputs each comes from, counted over all the images
    thumbnail: Tensor
    previous: Tensor
    shows: Tensor  # false for a newline or a class token


def _needing(need: str | None) -> Any:
    """A field that is computed when it is first read, provided that the method has declared this need."""
    reader: cached_property[Any] = cached_property(lambda self: self._read(reader.attrname, need))
    return reader


@dataclass(frozen=True)
class ImageTokens:
    """The N image tokens of one prompt, in order, as `TokenMethod.score` gets them at layer `k`.

    Tensors are on one device, and each is computed only if it is read. Floating-point ones are float32 unless
    stated otherwise. The *question* is the T text tokens after the last image, or all the text if none
    follows it. Some fields exist only if the method lists a name in its `needs`.

    Attributes:
        hidden: `[N, width]`, the hidden states that enter layer `k`.
        attention: `[N]`, the attention from the prompt's last token in layer `k - 1`, or in the nearest layer
            that has attention, averaged over heads. It is `None` at `k=0`.
        image: `[N]`, the number of each token's image, from 0.
        thumbnail: `[N]`, whether the token belongs to the thumbnail of a tiled image.
        cells: `[N, 2]`, the row and column in the image's grid of tokens. A thumbnail has its own grid.
        boxes: `[N, 4]`, left, top, right and bottom, as fractions of what the encoder saw after any cropping
            or padding. The box of a newline or a class token is empty.
        previous: `[N]`, the index of the token at the same place in the previous frame, or -1.
        count: How many tokens will be kept.
        question: `[T, width]`, the input embeddings of the question.
        question_hidden: `[T, width]`, the question's hidden states as they enter layer `k`.
        cut: Which of the method's cuts this is, from 0.
        shared: A dict in which `score` can leave values for `merge_dropped`.
        layout: Has `image`, `tile`, `thumbnail`, `previous` and `shows` (false for a newline or a class
            token). Each is `[N]` and on the CPU, so reading it does not wait for the device.
        states: `hidden` without a copy. Its `blocks()` yields the rows in parts of a bounded size.
        image_embeddings: In the same form, the input embeddings of all the image tokens, including those that
            an earlier cut dropped.
        encoder_attention: `[N]`, the attention received in the last encoder layer that the model uses, from
            the class token or else from all patches. Needs `"encoder"`.
        encoder_features: `[N, any]`, the features as the projector receives them. Needs `"encoder"`.
        encoder_keys: `[N, head_dim]`, the keys of that encoder layer, averaged over heads and over the
            token's patches. Needs `"encoder_keys"`.
        class_features: `[tiles, any]`, the class tokens that the decoder does not get, as input for
            `project`, or `None` if there are none. Needs `"class_tokens"`.
        keys: `[N, kv_heads, head_dim]`, the keys of decoder layer `k - 1`, after RoPE and in the model's
            dtype. Needs `"keys"`.
        question_keys: `[T, kv_heads, head_dim]`, the same for the question. Needs `"keys"`.
        rope: `[N, head_dim]`, a vector of ones, rotated as that layer rotates each token. Needs `"keys"`.
        question_rope: `[T, head_dim]`, the same for the question. Needs `"keys"`.
    """

    hidden: Tensor
    attention: Tensor | None
    image: Tensor
    thumbnail: Tensor
    cells: Tensor
    boxes: Tensor
    previous: Tensor
    count: int
    question: Tensor
    cut: int = 0
    shared: dict[str, Any] = field(default_factory=dict)
    _readers: Mapping[str, Callable[..., Any]] = field(default_factory=dict, repr=False)

    question_hidden = _needing(None)
    image_embeddings = _needing(None)
    encoder_attention = _needing("encoder")
    encoder_features = _needing("encoder")
    encoder_keys = _needing("encoder_keys")
    class_features = _needing("class_tokens")
    keys = _needing("keys")
    question_keys = _needing("keys")
    rope = _needing("keys")
    question_rope = _needing("keys")

    def question_attention(self, queries: slice = slice(None)) -> Tensor:
        """Compute the question's attention to the image tokens in layer `k - 1`. Needs `"keys"`.

        Args:
            queries: Which of the question's tokens to use. The default is all of them.

        Returns:
            `[heads, queries, N]` attention weights.
        """
        return self._read("question_attention", "keys", queries)

    def project(self, features: Tensor) -> Tensor:
        """Run the model's projector. Needs `"encoder"`.

        Args:
            features: `[M, any]`, in the form of `encoder_features`.

        Returns:
            `[M, width]` image tokens.
        """
        return self._read("project", "encoder", features)

    def final_norm(self, hidden: Tensor) -> Tensor:
        """Apply the norm that follows the decoder's last layer.

        Args:
            hidden: `[M, width]` hidden states.

        Returns:
            The normalised states, in the same shape.
        """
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

    if not TYPE_CHECKING:  # otherwise a type checker would accept any misspelt field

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
