"""What a request really did."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from vlmprune.spans import Box, ImageSpan, View

REPORT_VERSION = 1


@dataclass(frozen=True)
class ImageReport:
    tokens: int
    kept_positions: tuple[int, ...]
    kept_indices: tuple[int, ...]
    frame: int | None
    _span: ImageSpan = field(repr=False)
    _view: View = field(repr=False)
    _effort: tuple[float, ...] | None = field(default=None, repr=False)  # the encoder's, by token

    def positions(self) -> list[int]:
        """Of all its tokens, kept or not. The methods below are by token too."""
        return self._span.positions()

    def boxes(self) -> Tensor:
        """[tokens, 4], as fractions of its `view`."""
        return self._span.boxes()

    def in_thumbnail(self) -> Tensor:
        return self._span.in_thumbnail()

    def effort(self) -> tuple[float, ...]:
        """The share of stock's encoder work that each token's patches got."""
        return self._effort or (1.0,) * self.tokens

    def view(self, processor: Any, width: int, height: int) -> Box:
        """The box, in pixels, that the model saw of an image of this size."""
        return self._view(processor, width, height, self.frame is not None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "kept_positions": list(self.kept_positions),
            "kept_indices": list(self.kept_indices),
            "frame": self.frame,
        }


@dataclass(frozen=True)
class RowReport:
    tokens_per_layer: tuple[int, ...]
    budget: int | None
    images: tuple[ImageReport, ...]
    encoder: EncoderReport | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "tokens_per_layer": list(self.tokens_per_layer),
            "budget": self.budget,
            "images": [image.to_dict() for image in self.images],
            "encoder": self.encoder and asdict(self.encoder),
        }


@dataclass(frozen=True)
class EncoderReport:
    tiles_in: int
    tiles_encoded: int
    patches_in: int
    patches_layer_average: float

    def __str__(self) -> str:
        return (
            f"{self.tiles_encoded} of {self.tiles_in} tiles; "
            f"{self.patches_layer_average:.0f} of {self.patches_in} patches, averaged over layers"
        )


@dataclass(frozen=True)
class DraftReport:
    passes: int  # of the decoder, after the prompt's
    accepted_tokens: int
    rejected_tokens: int

    def __str__(self) -> str:
        return f"{self.accepted_tokens} accepted, {self.rejected_tokens} rejected, in {self.passes} passes"


@dataclass(frozen=True, repr=False)
class Report:
    """Counts from one request, summed over its rows. docs/reference.md defines each field."""

    plan: str
    image_tokens_in: int
    image_tokens_out: int
    image_tokens_layer_average: float
    tokens_per_layer: tuple[int, ...]
    flops: int
    stock_flops: int
    rows: tuple[RowReport, ...]
    cache_entries: tuple[int, ...] = ()
    cache_bytes: int = 0
    stock_cache_bytes: int = 0
    reason: str | None = None
    notes: tuple[str, ...] = ()
    encoder: EncoderReport | None = None
    drafts: DraftReport | None = None

    @property
    def flop_ratio(self) -> float:
        return self.stock_flops / self.flops if self.flops else 1.0

    def to_dict(self) -> dict[str, Any]:
        plain = {
            name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()
        }
        del plain["rows"]
        plain["encoder"] = self.encoder and asdict(self.encoder)
        plain["drafts"] = self.drafts and asdict(self.drafts)
        rows = [row.to_dict() for row in self.rows]
        return {"version": REPORT_VERSION, **plain, "flop_ratio": self.flop_ratio, "rows": rows}

    def __repr__(self) -> str:
        lines = [
            ("plan", self.plan),
            *([("encoder", str(self.encoder))] if self.encoder else []),
            (
                "image tokens",
                f"{self.image_tokens_in} in, {self.image_tokens_out} out, "
                f"{self.image_tokens_layer_average:.1f} averaged over layers",
            ),
            ("tokens per layer", _by_layer(self.tokens_per_layer)),
            ("prefill FLOPs", f"{1 / self.flop_ratio:.0%} of stock (ratio {self.flop_ratio:.2f})"),
        ]
        if budgets := [str(row.budget) for row in self.rows if row.budget is not None]:
            lines.append(("budget", ", ".join(budgets)))
        if self.stock_cache_bytes:
            share = self.cache_bytes / self.stock_cache_bytes
            lines.append(("cache entries", _entries(self.cache_entries)))
            lines.append(("cache memory", f"{self.cache_bytes / 2**20:.2f} MiB, {share:.0%} of stock"))
        if self.drafts:
            lines.append(("drafts", str(self.drafts)))
        if self.reason:
            lines.append(("nothing removed", self.reason))
        lines += [("note", note) for note in self.notes]
        return "\n".join(f"{label:<18}{value}" for label, value in lines)


def _entries(counts: tuple[int, ...]) -> str:
    if 0 not in counts or not (held := [count for count in counts if count]):
        return _by_layer(counts)
    spread = f"{min(held)} to {max(held)}" if len(set(held)) > 1 else held[0]
    return f"{spread} in each of the {len(held)} of {len(counts)} layers that hold keys"


def _by_layer(counts: tuple[int, ...]) -> str:
    runs = [(count, [layer for layer, _ in run]) for count, run in groupby(enumerate(counts), lambda x: x[1])]
    if len(runs) == 1:
        return f"{counts[0]} in every layer"
    if len(runs) > 3:
        mean = sum(counts) / len(counts)
        return f"{counts[0]} in the first layer to {counts[-1]} in the last, mean {mean:.1f}"
    return ", ".join(
        f"{count} in layers {layers[0]}-{layers[-1]}" if len(layers) > 1 else f"{count} in layer {layers[0]}"
        for count, layers in runs
    )
