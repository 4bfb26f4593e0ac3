"""Reports of what a request removed and saved, counted from its tensors."""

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
    """What happened to one image or video frame.

    Attributes:
        tokens: The number of its tokens before pruning.
        kept_positions: The positions of the kept tokens in their row, not counting padding.
        kept_indices: The indices of the kept tokens within the image.
        frame: Its number in its video, or `None` for an image.
    """

    tokens: int
    kept_positions: tuple[int, ...]
    kept_indices: tuple[int, ...]
    frame: int | None
    _span: ImageSpan = field(repr=False)
    _view: View = field(repr=False)
    _effort: tuple[float, ...] | None = field(default=None, repr=False)  # the encoder's, by token

    def positions(self) -> list[int]:
        """The position in the row of each of its tokens, whether kept or not."""
        return self._span.positions()

    def boxes(self) -> Tensor:
        """[tokens, 4]: each token's box, as fractions of the image's `view`."""
        return self._span.boxes()

    def in_thumbnail(self) -> Tensor:
        return self._span.in_thumbnail()

    def effort(self) -> tuple[float, ...]:
        """For each token, the share of the stock encoder's work that was done on its patches."""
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
    """What happened to one row of a batch.

    Attributes:
        tokens_per_layer: The tokens that each decoder layer ran in prefill, including text.
        budget: The cache budget as a number of entries, or `None` if there is none.
        images: A report for each image or frame.
        encoder: The encoder's work on this row, or `None` if the plan has no vision method.
    """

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
    """The work of the image encoder under a vision method.

    Attributes:
        tiles_in: The tiles that the stock model would encode.
        tiles_encoded: The tiles that were encoded.
        patches_in: The patches that each layer of the stock encoder would run.
        patches_layer_average: The patches that a layer ran, averaged over layers.
    """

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
    """How well the drafted tokens of one `generate` call were guessed.

    Attributes:
        passes: The decoder passes after that of the prompt.
        accepted_tokens: The drafted tokens that the model agreed with.
        rejected_tokens: The drafted tokens that were discarded.
    """

    passes: int
    accepted_tokens: int
    rejected_tokens: int

    def __str__(self) -> str:
        return f"{self.accepted_tokens} accepted, {self.rejected_tokens} rejected, in {self.passes} passes"


@dataclass(frozen=True, repr=False)
class Report:
    """What one request removed and saved. Print it for a summary.

    The figures are counted from the tensors and summed over the rows of the batch, with beams counted once.

    Attributes:
        plan: The methods and their options, with `auto` replaced by what it chose.
        image_tokens_in: The image tokens of this turn before pruning.
        image_tokens_out: The image tokens that the vision and token methods left.
        image_tokens_layer_average: The image tokens that a decoder layer ran, averaged over layers. This is
            how papers usually state a budget.
        tokens_per_layer: The tokens that each decoder layer ran in prefill, including text.
        flops: The decoder's multiply-adds in prefill. A layer counts as 4nd² + n²d + 3ndf for n tokens, width
            d and MLP width f, or less with grouped keys. Only the experts that a token is routed to count.
        stock_flops: The same figure for the stock model.
        flop_ratio: `stock_flops` divided by `flops`.
        rows: A report for each row.
        cache_entries: The entries in each layer after the last call, or 0 for a layer with no keys of its
            own.
        cache_bytes: The cache's memory, including scores, positions, reserved slots and recurrent states. It
            leaves out a record of the conversation on the host, of up to 48 bytes a token.
        stock_cache_bytes: The memory that the stock model's cache would take.
        reason: Why nothing was removed. It is `None` if something was, and under `exact`.
        notes: Anything else that you should know about this request.
        encoder: The encoder's work, or `None` if the plan has no vision method.
        drafts: The counts of drafted tokens, or `None` if the call did not draft.
    """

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
        """Convert the report for JSON.

        Returns:
            The attributes as plain dicts, lists and numbers, with the format's `version`.
        """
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
