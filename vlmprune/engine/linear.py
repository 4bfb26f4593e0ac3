"""Linear layers in float32 on a CPU, for decoding with drafts and for the image encoder under `exact`.

PyTorch's default library can take twice as long for two rows as for one. oneDNN, which PyTorch also ships,
has no such step, above all with weights in its own layout. For one row or for many, either library can be
the faster, depending on the processor. So they take turns at the first calls of each size, which are timed.
"""

import time
from collections.abc import Hashable, Iterator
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
TRIALS = 3  # the timed calls of each library, for each size
_SECONDS: dict[Hashable, tuple[list[float], list[float]]] = {}  # for a row, by default and with oneDNN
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
    def serving(self) -> Iterator[None]:
        token = _WEIGHTS.set(None if torch.is_autocast_enabled("cpu") else self._weights)
        try:
            yield
        finally:
            _WEIGHTS.reset(token)


@contextmanager
def fast_linears(module: nn.Module) -> Iterator[None]:
    """For one call of `module`. oneDNN's operator has no gradient."""
    linears = FastLinears(None if torch.is_grad_enabled() else module)
    try:
        with linears.serving():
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
    rows = max(1, input.numel() // module.in_features)
    size = rows.bit_length(), module.in_features, module.out_features, weight.is_mkldnn
    default, onednn = _SECONDS.setdefault((size, torch.get_num_threads()), ([], []))
    is_trial = len(onednn) < TRIALS
    # Noise only ever adds time, and so does the first use of a shape.
    uses_onednn = len(onednn) < len(default) if is_trial else min(onednn) < min(default)
    began = time.perf_counter()
    output: Tensor = (
        torch.ops.mkldnn._linear_pointwise(input, weight, module.bias, "none", [], "")
        if uses_onednn
        else nn.Linear.forward(module, input)
    )
    if is_trial:
        (onednn if uses_onednn else default).append((time.perf_counter() - began) / rows)
    return output
