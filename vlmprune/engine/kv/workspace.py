"""Memory for compiled decoding, which keeps its addresses from one request to the next.

A CUDA graph is recorded for the shapes and the addresses of its inputs. So a cache moves in here while it
decodes, in one of a few widths, and the graph that an earlier request recorded is replayed.
"""

import math
import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

LEAST_BUCKET, BUCKETS_PER_DOUBLING = 64, 4
_WORKSPACES: WeakKeyDictionary[Any, "Workspace"] = WeakKeyDictionary()  # by decoder
_LOCK = threading.Lock()


def bucket(width: int) -> int:
    """The next of 64, 80, 96, 112, 128, 160 and so on, which wastes a fifth at most."""
    step = 2 ** (max(width, LEAST_BUCKET).bit_length() - 1) // BUCKETS_PER_DOUBLING
    return max(LEAST_BUCKET, math.ceil(width / step) * step)


class Workspace:
    def __init__(self) -> None:
        self._storage: dict[Hashable, Tensor] = {}
        self._user: Any = None  # a weak reference, so that a loop which has failed does not hold it for ever

    @classmethod
    def borrow(cls, decoder: Any, user: object) -> "Workspace":
        """The decoder's own until `give_back`, or a new one if another thread has that."""
        with _LOCK:
            workspace = _WORKSPACES.setdefault(decoder, cls())
            if workspace._user is not None and workspace._user() is not None:
                workspace = cls()
            workspace._user = ref(user)
            return workspace

    def give_back(self) -> None:
        self._user = None

    @staticmethod
    def release(model: Any) -> None:
        with _LOCK:
            for module in model.modules() if _WORKSPACES else ():
                _WORKSPACES.pop(module, None)

    def take(self, name: Hashable, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """Not initialised. Every shape of one name starts at the same address, until a larger one comes."""
        key, size = (name, like.dtype, like.device), math.prod(shape)
        with torch.inference_mode(False):  # or a request outside that mode could not write to it
            if key not in self._storage or len(self._storage[key]) < size:
                self._storage[key] = torch.empty(size, dtype=like.dtype, device=like.device)
            # Not a view, as the compiler would guard on the size of what lies behind it.
            tensor = self._storage[key][:size].view(shape).detach()
        torch._dynamo.mark_static_address(tensor, guard=False)  # CUDA graphs write only to such inputs
        return tensor

    def holding(self, name: Hashable, tensor: Tensor) -> Tensor:
        return self.take(name, tuple(tensor.shape), tensor).copy_(tensor)
