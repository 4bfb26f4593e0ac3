"""The operations that a decode step asks of the cache, whatever kind of layers it has."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlmprune.engine.attention.step import Backend, StepAttention
from vlmprune.engine.kv.slots import Memo
from vlmprune.engine.kv.workspace import Workspace


@dataclass(frozen=True)
class Decoding:
    """The settings of one run of decode steps."""

    attention: StepAttention
    workspace: Workspace | None  # the memory at fixed addresses that a compiled step needs
    expects_more: bool  # whether further steps will follow before a flush, so that allocating ahead pays


@dataclass(frozen=True)
class NewTokens:
    """Where a step's tokens go. An offset counts the tokens that a row has gained since the flush."""

    count: int  # in each row
    first: int | None  # the first token's offset, if it is the same in every row and known on the host
    offsets: Tensor | None  # [batch or 1, count]; None for a single token at `first`
    reach: int | None  # one more than the highest offset; None in a compiled step, which uses every slot


class LayerGroup(ABC):
    """Cache layers of one kind that decode together, so that they share one mask and one eviction.

    A step calls `reserve` and `begin_step`, then `write` and `attend` for each layer, and then `end_step`.
    All but `reserve` may be compiled. The layers' own bookkeeping waits for `flush`.
    """

    most_steps = sys.maxsize  # the tokens that a row may gain before the group must be flushed

    def reserve(self, reach: int) -> None:  # noqa: B027
        """Make room for tokens at offsets below `reach`."""

    @abstractmethod
    def begin_step(self, new: NewTokens) -> None: ...

    @abstractmethod
    def write(self, member: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new entries of one of the group's layers, and return all that it attends to."""

    @abstractmethod
    def attend(
        self, member: int, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        """Attend to a member's entries. A later layer that shares its keys calls this too."""

    @abstractmethod
    def end_step(self) -> None: ...

    def check(self) -> None:  # noqa: B027
        """Raise any error that a compiled step could not raise by itself."""

    @abstractmethod
    def flush(self, memo: Memo) -> None:
        """Bring the layers up to date. Entries past the `unflushed` tokens of the state are dropped."""
