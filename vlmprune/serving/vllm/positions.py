"""Original positions. Text gets its own from the counts; each survivor's rides behind its embedding.

So a prefix-cache hit needs no encoder output, and a prefill chunk may end anywhere in an image.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlmprune.devices import upload

AXES, DIGITS, BASE = 3, 3, 128  # bfloat16 holds such a digit exactly
COLUMNS = AXES * DIGITS


def prompt_positions(length: int, images: Sequence[tuple[int, Tensor]]) -> tuple[Tensor, int]:
    """[3, length], and how far an answer's positions are ahead of its tokens' places.

    `images` has each one's place in the prompt and the positions of its `ImagePlan`, in order.
    """
    positions, ahead = torch.arange(length).repeat(AXES, 1), 0
    for start, own in images:
        end = start + own.shape[1] - 1
        positions[:, start:end] = own[:, :-1] + (start + ahead)
        ahead += int(own[0, -1]) - (end - start)
        positions[:, end:] = torch.arange(end, length) + ahead
    return positions, ahead


def with_offsets(features: Tensor, offsets: Tensor) -> Tensor:
    """`offsets` is [3, tokens] on the CPU."""
    digits = offsets.T[..., None] // BASE ** torch.arange(DIGITS) % BASE
    return torch.cat([features, upload(digits.flatten(1), features.device, features.dtype)], dim=1)


class Offsets:
    """Takes a step's offsets from its embeddings to its forward, in tensors that never move.

    A CUDA graph replays `applied` without running its Python, so that reads and writes only these.
    It is called from the model's own methods, which all of vLLM's runners use. `get_model_state_cls` would
    serve only one of them: the first runner ignores that hook, and the standalone CPU runner refuses it.
    """

    def __init__(self, most_tokens: int, rotary_rows: int, device: torch.device) -> None:
        self._last_position = rotary_rows - 1  # vLLM's kernels read the table without checking bounds
        self._waiting = torch.zeros(most_tokens, AXES, dtype=torch.long, device=device)
        # One spare column, as in vLLM's own: a compiled decoder expects rows that are not contiguous.
        self._positions = torch.zeros(AXES, most_tokens + 1, dtype=torch.long, device=device)
        self._weights = BASE ** torch.arange(DIGITS, device=device)
        self._has_written = False

    def take(self, embeddings: Sequence[Tensor], is_image: Tensor | None) -> list[Tensor]:
        """Once for each step. Returns the embeddings without their offsets."""
        if self._has_written:  # an assertion on the device, which the host does not wait for
            torch._assert_async(~self._waiting.any(), "vlmprune: a step ran without its images' positions")
        self._has_written = bool(len(embeddings))
        if len(embeddings):
            assert is_image is not None
            digits = torch.cat([x[:, -COLUMNS:] for x in embeddings]).long().unflatten(1, (AXES, DIGITS))
            mask = upload(is_image, digits.device)[:, None]
            self._waiting[: len(mask)].masked_scatter_(mask, (digits * self._weights).sum(dim=2))
        return [x[:, :-COLUMNS] for x in embeddings]

    def applied(self, positions: Tensor) -> Tensor:
        """`positions` is [3, tokens], padding included."""
        own, waiting = self._positions[:, : positions.shape[1]], self._waiting[: positions.shape[1]]
        own.copy_(positions).add_(waiting.T).clamp_(max=self._last_position)
        waiting.zero_()
        return own
