"""Our own cache method, which keeps the part of the image that the question points to."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlmprune.devices import upload
from vlmprune.errors import OptionError
from vlmprune.methods.cache.base import CacheMethod, Entries, at_most
from vlmprune.methods.cache.pooling import pooled
from vlmprune.methods.cache.snapkv import leaving_space_for_the_answer
from vlmprune.methods.cache.weights import Weights, parse_weights, weights_text

OBSERVATION_WINDOW, RECENT = 32, 4
NEIGHBOURS = 0.45  # the share of a score that comes from the mean of three neighbouring entries
# The share of a score that comes from all heads and earlier layers, and its decay with each layer.
SHARED, FADING = 0.9, 0.8


@dataclass(frozen=True, kw_only=True)
class Focus(CacheMethod):
    """Evict as SnapKV does, but share image scores across heads and layers, and favour middle layers.

    The prompt's last 32 tokens score the entries, and the very last counts for as much as all 32. Image
    scores are shared across heads and with earlier layers, because the heads that read the answer from the
    image do not attend to it until the answer is being written. Only the 4 newest entries are reserved. This
    method is our own.

    It is meant for short answers: in a long transcription, the model invents the text that was evicted. Its
    default schedule was fitted to one small model. For your own, `vlmprune tune --method focus --calibrate`
    measures `layer_shares`, from how far each layer's attention moves between answer tokens, and
    `head_weights`, from how well each head's attention in the prompt predicts what the answer then reads.

    Args:
        layer_shares: Each layer's share of the total budget, as numbers separated by spaces. `None` follows
            `schedule`.
        head_weights: The weight of each KV head in the shared scores, with a semicolon between layers. `None`
            weights them equally.
    """

    reads_question, needs = True, ("attention",)

    schedule: str = "middle"

    layer_shares: str | None = None
    head_weights: str | None = None

    def __post_init__(self) -> None:
        for name in ("layer_shares", "head_weights"):
            if (given := getattr(self, name)) is not None:
                self._normalise(**{name: weights_text(parse_weights(name, str(given)))})
        super().__post_init__()

    @property
    def _shares(self) -> list[float]:
        rows = parse_weights("layer_shares", self.layer_shares) if self.layer_shares else ()
        return [x for row in rows for x in row]

    @property
    def _heads(self) -> Weights:
        return parse_weights("head_weights", self.head_weights) if self.head_weights else ()

    def _for_another_model(self, found: str) -> OptionError:
        return OptionError(f"{self.name} was tuned for another model, as this one has {found}: tune it again")

    def layer_budgets(self, budget: int, layers: int) -> tuple[int, ...]:
        if {len(self._shares), len(self._heads)} - {0, layers}:
            raise self._for_another_model(f"{layers} layers with keys")
        return (
            self._shared_out(budget, self._shares) if self._shares else super().layer_budgets(budget, layers)
        )

    def observation_window(self, budget: int, is_prompt: bool) -> int:
        return OBSERVATION_WINDOW if is_prompt else 0

    def query_weights(self, from_end: Tensor) -> Tensor:
        """The last token counts for as much as the whole observation window."""
        return 1.0 + OBSERVATION_WINDOW * (from_end == 1)

    def rescore(self, entries: Entries, mass: Tensor) -> Tensor:
        # Image scores are shared across heads and earlier layers.
        is_image = entries.is_image
        own = mass.lerp(pooled(mass, entries, ~is_image, "avg", 3), NEIGHBOURS) * is_image
        index, earlier = entries.index.clamp(min=0).flatten(1).long(), entries.shared.get("votes")
        assert entries.most_seen is not None  # it scores prompts only
        width = entries.most_seen if earlier is None else earlier.shape[1]
        votes = own.new_zeros(len(own), width).scatter_add_(1, index, self._weighed(own, entries).flatten(1))
        if earlier is not None:  # a cut renumbers a row's tokens, and its votes then begin again
            faded, seen = FADING * earlier.to(own.device), entries.shared["tokens_seen"]
            votes += (
                faded
                if seen is entries.tokens_seen
                else faded * (seen.to(own.device) == entries.tokens_seen)[:, 0]
            )
        entries.shared.update(votes=votes, tokens_seen=entries.tokens_seen)
        shared = votes.gather(1, index).view_as(own) * is_image
        shared *= own.sum(dim=2, keepdim=True) / shared.sum(dim=2, keepdim=True).clamp(min=1e-30)
        return torch.where(is_image, own.lerp(shared, SHARED), mass)

    def _weighed(self, own: Tensor, entries: Entries) -> Tensor:
        if not self._heads:
            return own
        assert entries.layer is not None
        if len(self._heads[entries.layer]) != own.shape[1]:
            raise self._for_another_model(f"{own.shape[1]} KV heads in a layer")
        if "head_weights" not in entries.shared:  # one upload serves every layer
            rows = pad_sequence([torch.tensor(x) for x in self._heads], batch_first=True)
            entries.shared["head_weights"] = upload(rows, own.device)
        return own * entries.shared["head_weights"][entries.layer, : own.shape[1], None].to(own.device)

    def score(self, entries: Entries) -> Tensor:
        return leaving_space_for_the_answer(entries, lambda budget: at_most(budget // 2, RECENT))
