"""The interface of a cache method that evicts nothing, and stores image entries in fewer bits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.base import Method
from vlmprune.plan.options import share

BLOCK = 32  # entries that are quantised and read together
Blocks = Sequence[Tensor]
"""The method's own tensors, each [batch, kv_heads, blocks, ...]."""


@dataclass(frozen=True, kw_only=True)
class Quantiser(Method, ABC):
    """The base class of cache methods that evict nothing, and store image entries in fewer bits.

    Args:
        read: The share of the quantised blocks that each decoding step reads, starting with those that it is
            likely to attend to most. At 1.0 it reads them all.
    """

    stage, reads_question = "cache", False

    read: float | str = 1.0

    def __post_init__(self) -> None:
        self._normalise(read=share("read", self.read))

    @abstractmethod
    def pack(self, keys: Tensor, values: Tensor) -> Blocks:
        """Both are [batch, kv_heads, blocks, BLOCK, head_dim]."""

    @abstractmethod
    def unpack(self, blocks: Blocks, like: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values, [batch, kv_heads, entries, head_dim], in the dtype of `like`."""

    @abstractmethod
    def highest_logits(self, blocks: Blocks, queries: Tensor, present: Tensor | None) -> Tensor:
        """[batch, kv_heads, queries, blocks]: an estimate of each query's highest logit in each block.

        `present` is [batch, blocks], and is given if some blocks are padding.
        """

    def attend_fused(
        self,
        blocks: Blocks,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: Tensor | None,
        scale: float,
    ) -> Tensor | None:
        """A step's attention to the `read` share of the blocks and to these whole entries, in one kernel.

        It is shaped as `queries`, or None if there is no kernel. `visible` is [batch, slots].
        """
        return None

    def warm_up(self, head_dim: int, device: torch.device) -> None:
        """Compile that kernel now, so that a timed step does not."""
        block = torch.zeros(1, 1, 1, BLOCK, head_dim, device=device)
        self.attend_fused(self.pack(block, block), block[0], block[0], block[0], None, 1.0)
