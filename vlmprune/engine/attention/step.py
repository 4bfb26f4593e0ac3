"""Attention for the few new tokens of a decode step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlmprune.engine.attention.formats import MaskFormat, additive, mask_format
from vlmprune.engine.attention.scores import attend_grouped

Backend = Callable[[str], Callable[..., Any]]  # an attention implementation by name, bound to its module


@dataclass(frozen=True)
class StepAttention:
    """Chooses between the model's own backend and a direct SDPA call, which never repeats grouped keys."""

    backend: str
    form: MaskFormat
    matches_stock: bool  # the request has lost nothing, so even its rounding must equal the stock model's
    is_direct: bool

    @classmethod
    def of(cls, backend: str, matches_stock: bool, is_compiled: bool) -> "StepAttention":
        is_direct = is_compiled or (backend == "sdpa" and not matches_stock)
        return cls(backend, mask_format(backend), matches_stock and not is_compiled, is_direct)

    def mask(self, visible: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """The mask for `attend`, from the slots that each query sees: [batch, kv_heads or 1, new, slots]."""
        if query.shape[2] > 1:
            return additive(visible, query.dtype).repeat(1, 1, query.shape[1] // key.shape[1], 1)
        return additive(visible, query.dtype) if self.form is MaskFormat.ADDITIVE else visible

    def attend(
        self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> Any:
        if mask is not None:
            mask = mask.to(query.device)
        # No backend takes a mask that differs by KV head, or one that is laid out for grouped queries.
        if self.is_direct or (mask is not None and max(mask.shape[1:3]) > 1):
            return attend_grouped(query, key, value, mask, scale), None
        if mask is not None and self.form is MaskFormat.PADDING_ONLY:
            if mask.is_floating_point():
                return attend_grouped(query, key, value, mask, scale), None
            mask = mask[:, 0, 0]
        return backend(self.backend)(query, key, value, mask)
