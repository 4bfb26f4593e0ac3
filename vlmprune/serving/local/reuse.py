"""Keeping the work of earlier requests: the features of their images, and their KV caches.

Features serve under every plan. A cache serves only where its entries cannot depend on the text that follows
them, so that reuse never changes an answer. A store belongs to one model and one plan.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.measure.features import Encoded, Visual, encode, replay, visuals_of
from vlmprune.measure.keys import digest
from vlmprune.models import Family
from vlmprune.plan.plan import Plan
from vlmprune.report import Report

MOST_ENTRIES = 128
# A prefix is reused in whole blocks, or up to the end of an image, a prompt or an answer. With any other
# length, `cached_tokens` would let one client spell out another's prompt token by token.
BLOCK = 32
IMAGE_MARKERS = 8  # the tokens before an image that may belong to it, and so must be run with it
LEAST_NEW = 2  # the engine takes a single token on a cache for a decode step, and not for a prompt


@dataclass(frozen=True)
class PromptKey:
    owner: str  # requests share work only if this is equal
    tokens: np.ndarray  # the ids, with the bits of a digest of its pixels in place of each image's tokens
    visuals: list[tuple[str, range]]  # the digest and the columns of each, in the order of `visuals_of`

    @classmethod
    def of(cls, family: Family, inputs: Any, owner: str) -> "PromptKey":
        tokens, visuals = inputs["input_ids"][0].numpy().astype(np.int64), []
        for visual in visuals_of(family, inputs):
            content = hashlib.sha256(repr(visual.content).encode())
            positions = [x for image in visual.images for x in image.positions()]
            tokens[positions] = np.resize(
                np.frombuffer(content.digest(), np.int64) | -(2**63), len(positions)
            )
            visuals.append((content.hexdigest(), range(visual.images[0].start, visual.images[-1].end)))
        return cls(owner, tokens, visuals)

    @property
    def images_end(self) -> int:
        return max((columns.stop for _, columns in self.visuals), default=0)


class Prefix(NamedTuple):
    key: PromptKey
    tokens: np.ndarray  # all that the cache holds: the start of the key's, or those and an answer
    cache: PrunedCache
    report: Report  # of the pass that ran its images


class Reuse:
    def __init__(self, family: Family, plan: Plan, most_bytes: int) -> None:
        """Make it before the plan is attached, because it stands in for the model's image encoder."""
        self.family, self.plan, self.most_bytes = family, plan, most_bytes
        self.keeps_caches = plan.ignores_question
        self.nbytes = 0
        self._entries: OrderedDict[str, tuple[Encoded | Prefix, int]] = OrderedDict()
        self._replayed: list[tuple[Visual, Encoded]] = []
        for modality in family.token_ids:
            owner, name = family.model.base_model, f"get_{modality}_features"
            setattr(owner, name, self._replaying_encoder(getattr(owner, name), modality))

    def _replaying_encoder(self, encoder: Callable[..., Any], modality: str) -> Callable[..., Any]:
        @wraps(encoder)
        def encoder_or_replay(*args: Any, **kwargs: Any) -> Any:
            own = [x for x in self._replayed if x[0].modality == modality]
            return (replay(encoder, own) if own else encoder)(*args, **kwargs)

        return encoder_or_replay

    def features(self, key: PromptKey, inputs: Any, start: int) -> tuple[list[tuple[Visual, Encoded]], int]:
        """Those of the images after the first `start` tokens, and how many of their tokens were stored."""
        found: dict[str, Encoded] = {}
        pairs, reused = [], 0
        for visual, (content, columns) in zip(visuals_of(self.family, inputs), key.visuals, strict=True):
            if columns.start < start:
                continue
            name = digest(key.owner, content)
            if isinstance(stored := self._get(name), Encoded):
                found[name], reused = stored, reused + visual.tokens
            elif name not in found:
                found[name] = encode(self.family, visual, self.plan.encoder)
            pairs.append((visual, found[name]))
        for name, encoded in found.items():
            parts = tree_leaves([encoded.features, [vars(x) for x in encoded.images]])
            storages = {x.untyped_storage() for x in parts if isinstance(x, Tensor)}
            self._put(name, encoded, sum(x.nbytes() for x in storages))
        return pairs, reused

    @contextmanager
    def replaying(self, features: list[tuple[Visual, Encoded]]) -> Iterator[None]:
        self._replayed = features
        try:
            yield
        finally:
            self._replayed = []

    def longest_prefix(self, key: PromptKey) -> Prefix | None:
        """A copy of the longest stored start of this prompt."""
        usable = [
            (self._usable(x, key), name) for name, (x, _) in self._entries.items() if isinstance(x, Prefix)
        ]
        length, name = max(usable, default=(0, ""))
        if not length or not isinstance(prefix := self._get(name), Prefix):
            return None
        cache = prefix.cache.fork()
        if length < len(prefix.tokens):
            cache.crop(length - len(prefix.tokens))
        return prefix._replace(tokens=prefix.tokens[:length], cache=cache)

    def _usable(self, prefix: Prefix, key: PromptKey) -> int:
        """How many of its tokens can start this prompt."""
        own, most = prefix.key, min(len(prefix.tokens), len(key.tokens) - LEAST_NEW)
        if own.owner != key.owner or most < 1:
            return 0
        shared = int(np.append(prefix.tokens[:most] != key.tokens[:most], True).argmax())
        # A plan that prunes chooses among all of a prompt's images together.
        least = 1 if self.plan.exact else max(1, own.images_end, key.images_end)
        least = max(
            least, len(prefix.tokens) if prefix.cache.recurrent_layers else prefix.cache.state.slid_at
        )
        ends = {
            len(prefix.tokens),
            len(own.tokens),
            len(own.tokens) - LEAST_NEW,
            *range(0, shared + 1, BLOCK),
        }
        for length in sorted(ends | {columns.stop for _, columns in own.visuals}, reverse=True):
            is_in_image = any(x.start - IMAGE_MARKERS < length < x.stop for _, x in key.visuals)
            if least <= length <= shared and not is_in_image:
                return length
        return 0

    def keep(self, key: PromptKey, answer: Sequence[int], cache: PrunedCache, report: Report) -> None:
        """Take over a `cache` that holds the start of this prompt, or the prompt and this `answer`."""
        if self.keeps_caches:
            tokens = np.append(key.tokens, np.array(answer, np.int64))[: cache.state.columns]
            name = digest(key.owner, hashlib.sha256(tokens.tobytes()).hexdigest())
            self._put(name, Prefix(key, tokens, cache, report), cache.nbytes())

    def _get(self, name: str) -> Encoded | Prefix | None:
        if name not in self._entries:
            return None
        self._entries.move_to_end(name)
        return self._entries[name][0]

    def _put(self, name: str, entry: Encoded | Prefix, size: int) -> None:
        if size > self.most_bytes:
            return
        self.nbytes += size - self._entries.pop(name, (None, 0))[1]
        self._entries[name] = entry, size
        while self.nbytes > self.most_bytes or len(self._entries) > MOST_ENTRIES:
            self.nbytes -= self._entries.popitem(last=False)[1][1]
