"""All that is known of one decoder forward before it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlmprune.engine.inputs.request import Request
from vlmprune.engine.inputs.turns import Pool, PromptTurn
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.engine.vision.overview import Shares
from vlmprune.plan.plan import Plan
from vlmprune.spans import SpanMap


@dataclass(frozen=True)
class Chunk:
    """The part of a forward that goes through the layers in one pass."""

    columns: slice
    present: Tensor  # [batch, its columns]
    is_prompt: bool


@dataclass(frozen=True)
class Context:
    """It refers to no pass and no selection. Masks are [batch, columns], on the CPU."""

    request: Request
    plan: Plan
    decoder: Any
    backend: str  # the decoder's own attention
    inputs: Mapping[str, Any]  # the decoder's arguments
    embeds: Tensor
    spans: SpanMap
    chunks: Sequence[Chunk]
    cache: PrunedCache | None
    state: BatchState  # the cache's, which this forward advances
    past: BatchState  # a copy of it from before
    encoder_outputs: Sequence[Sequence[EncoderOutput]]  # by row and image, if the plan needs them
    encoded: Tensor  # all real tokens but those of tiles that the vision stage left out
    turns: Sequence[PromptTurn]  # those that a token method may prune
    pools: Sequence[Pool]  # of those turns: the ones from which it drops something
    printed: Shares  # if the token method follows them
    removes_tokens: bool  # by either stage
    deepstack_features: Sequence[Tensor]  # by layer: what is added to the image tokens after it
    is_bidirectional: bool  # whether an image's tokens attend to one another in both directions
    wants_last_logits: bool
    wants_attentions: bool
    is_one_token: bool  # whether it adds one real token to each row of a cache
    targets: Tensor | None  # by column, the label that its logits predict: a view of the model's own copy
