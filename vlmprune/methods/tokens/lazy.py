"""Tensors that are gathered or sent to the device only when a method reads them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

from torch import Tensor

BLOCK_NUMBERS = 2**24


@dataclass(frozen=True)
class States:
    """N rows of a larger tensor, left in place and in the model's dtype."""

    source: Tensor  # [any, width]
    places: Tensor  # [N], on the same device

    def at(self, places: Tensor) -> Tensor:
        """A copy in float32 of some of the `places`, which may have any shape."""
        return self.source.index_select(0, places.flatten()).unflatten(0, places.shape).float()

    def blocks(self) -> Iterator[Tensor]:
        """All the rows in float32, a bounded number at a time."""
        return map(self.at, self.places.split(self.block_rows))

    @property
    def block_rows(self) -> int:
        return max(1, BLOCK_NUMBERS // self.source.shape[1])

    def __call__(self) -> Tensor:
        return self.at(self.places)


def later(make: Callable[[], Tensor]) -> Tensor:
    """Stands for a tensor in `ImageTokens`, which calls `make` when that field is first read."""
    return cast(Tensor, make)
