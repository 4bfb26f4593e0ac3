"""Refusing the uses of a pruned model that would bypass its plan, or run it wrongly."""

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch

from vlmprune.engine.compat import is_capturing_graph
from vlmprune.engine.hf.wrapping import Wrapper
from vlmprune.errors import UnsupportedError

LOST_WRAPPERS = (
    "other code has replaced this model's forward since prune(), as removing offload hooks does, "
    "so the plan would not be followed: call prune() again, or unprune()"
)
SHALLOW_COPY = (
    "this is a shallow copy of a pruned model, and would run the original's modules: "
    "use copy.deepcopy, or unprune() before copying and prune() the copy"
)


class _ForDeepCopies:
    """A deep copy or a pickle turns this back into its wrapper. A shallow copy keeps it, and is refused."""

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrapper = wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self.wrapper], 0)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(SHALLOW_COPY)


def state_for_copies(owner: Any, module: Any, original: Callable[[], Any], inputs: Any) -> dict[str, Any]:
    """In place of `__getstate__`, as a wrapper in a shallow copy would still run the original module."""
    return {name: _ForDeepCopies(x) if isinstance(x, Wrapper) else x for name, x in original().items()}


def refuse_data_parallel(*_: Any) -> None:
    raise UnsupportedError(
        "DataParallel cannot replicate a pruned model, as each replica would run the original's weights: use "
        "DistributedDataParallel (torchrun or accelerate launch), or one GPU. Trainer picks DataParallel "
        "when one process sees several GPUs"
    )


def refuse_continuous_batching(*_: Any) -> None:
    raise UnsupportedError(
        "continuous batching (generate_batch) uses a paged cache, from which entries cannot be removed: "
        "call generate on a padded batch, or unprune() the model"
    )


@torch.compiler.assume_constant_result  # so that a tracer runs it, and does not trace it
def refuse_graph_capture() -> None:
    if is_capturing_graph():
        raise UnsupportedError(
            "torch.export and torch.jit.trace cannot capture a pruned model, as which tokens it keeps "
            "depends on each input: unprune() it first"
        )
