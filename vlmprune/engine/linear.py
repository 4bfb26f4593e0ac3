"""Linear layers in float32 on a CPU, for drafted passes and for the image encoder under `exact`.

PyTorch's default library there is tuned for one row or for many, and takes about twice as long for two rows
as for one. oneDNN, which PyTorch also ships, has no such step, above all with weights in its own layout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

LEAST_WEIGHTS = 2**16  # a smaller layer gains less than oneDNN's call costs
PASSES_BEFORE_COPY = 8  # copying the weights into oneDNN's layout takes about as long as this many passes
MOST_COPIED_BYTES = 2**31  # a larger model is not copied, because memory may be short
TYPICAL_ROWS = 16
_WEIGHTS: ContextVar[dict[nn.Linear, Tensor] | None] = ContextVar("oneDNN weights", default=None)


class FastLinears:
    """Serves one request. The modules are shared, so other threads still take their usual path."""

    def __init__(self, *parts: nn.Module | None) -> None:
        is_usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        modules = [x for part in parts if part is not None and is_usable for x in part.modules()]
        self._weights: dict[nn.Linear, Tensor] = {x: x.weight.data for x in modules if _suits(x)}
        self._wide_passes, self._is_copied = 0, False
        for module in self._weights:
            vars(module)["forward"] = partial(_forward, module)

    def remove(self) -> None:
        for module in self._weights:
            vars(module).pop("forward", None)
        self._weights = {}

    def prepare(self, tokens: int) -> bool:
        """Call this before a pass of so many tokens. It returns True if passes get faster from now on."""
        self._wide_passes += tokens > 1
        return self._wide_passes > PASSES_BEFORE_COPY and not self._is_copied and self.copy_weights()

    def copy_weights(self) -> bool:
        """Copy them into oneDNN's layout, unless they are too large. It returns whether they were copied."""
        if 0 < sum(x.nbytes for x in self._weights.values()) <= MOST_COPIED_BYTES:
            reorder = torch.ops.mkldnn._reorder_linear_weight
            self._weights = {module: reorder(x, TYPICAL_ROWS) for module, x in self._weights.items()}
            self._is_copied = True
        return self._is_copied

    @contextmanager
    def serving(self, tokens: int) -> Iterator[None]:
        is_faster = (tokens > 1 or self._is_copied) and not torch.is_autocast_enabled("cpu")
        token = _WEIGHTS.set(self._weights if is_faster else None)
        try:
            yield
        finally:
            _WEIGHTS.reset(token)


@contextmanager
def fast_linears(module: nn.Module) -> Iterator[None]:
    """For one call of `module` on many tokens. oneDNN's operator has no gradient."""
    linears = FastLinears(None if torch.is_grad_enabled() else module)
    try:
        with linears.serving(TYPICAL_ROWS):
            yield
    finally:
        linears.remove()


def _suits(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is a plain linear layer that nothing else has patched or quantised."""
    if type(module) is not nn.Linear or "forward" in vars(module) or type(module.weight) is not nn.Parameter:
        return False
    weight = module.weight
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= LEAST_WEIGHTS


def _forward(module: nn.Linear, input: Tensor) -> Tensor:
    if (weight := (_WEIGHTS.get() or {}).get(module)) is None:
        return nn.Linear.forward(module, input)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, module.bias, "none", [], "")
    return output
