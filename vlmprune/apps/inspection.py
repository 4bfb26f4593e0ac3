"""Where an unpruned model looks, and what a cache method keeps of that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor

from vlmprune.api import CACHE_KEYWORD, Attention, observing, pruned
from vlmprune.apps.viz.overlay import heat_map
from vlmprune.errors import InputError, OptionError
from vlmprune.methods import CacheMethod, SnapKV
from vlmprune.plan.options import Amount, whole_number
from vlmprune.report import ImageReport

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INSPECTION_VERSION = 1
STRONG_ATTENTION = 0.01


@dataclass(frozen=True)
class Inspection:
    """Where the stock model looks in one prompt, as `inspect` measures it.

    Attributes:
        image_share: For each layer, the share of the last prompt token's attention that goes to images,
            averaged over heads. It is `None` for a recurrent layer. A good `k` is where this falls off.
        image_token_share: The share of the prompt's tokens that are image tokens, for comparison.
        hit_rate: For each layer, the share that SnapKV kept of the prompt entries that the answer needs. An
            entry is needed if a token of the stock answer gives it at least 1% of a KV head's attention. It
            is `None` for a layer with no such entries.
        budget: SnapKV's budget, as a number of entries.
    """

    image_share: tuple[float | None, ...]
    image_token_share: float
    hit_rate: tuple[float | None, ...]
    budget: int
    _attention: dict[int, Tensor] = field(repr=False)  # by layer that has any: [prompt tokens]
    _images: tuple[ImageReport, ...] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Convert the figures for JSON.

        Returns:
            The attributes, with the format's `version`.
        """
        figures = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {"version": INSPECTION_VERSION, **figures}

    def attention_map(
        self, pictures: Image.Image | Sequence[Image.Image], processor: Any, layer: int
    ) -> Image.Image:
        """Colour the images by the attention that the prompt's last token gave each place.

        Args:
            pictures: The prompt's image or images, as they were given to the processor.
            processor: The model's processor.
            layer: The decoder layer whose attention is shown.

        Returns:
            The coloured images, side by side.
        """
        if whole_number("layer", layer) >= len(self.image_share):
            raise OptionError(f"layer must be from 0 to {len(self.image_share) - 1}, not {layer}")
        if layer not in self._attention:
            choices = ", ".join(map(str, self._attention))
            raise OptionError(f"layer {layer} is recurrent, and has no attention: choose from {choices}")
        return heat_map(pictures, self._images, processor, self._attention[layer])

    def plot_image_share(self) -> Figure:
        """Plot `image_share` by layer. It needs the `plot` extra.

        Returns:
            A matplotlib figure.
        """
        from vlmprune.apps.viz.plots import image_share_plot

        return image_share_plot(self.image_share, self.image_token_share)

    def plot_hit_rate(self) -> Figure:
        """Plot `hit_rate` by layer. It needs the `plot` extra.

        Returns:
            A matplotlib figure.
        """
        from vlmprune.apps.viz.plots import hit_rate_plot

        return hit_rate_plot(self.hit_rate, self.budget)


def nearest_with_attention(found: Inspection, layer: int) -> int:
    return min((i for i, x in enumerate(found.image_share) if x is not None), key=lambda i: abs(i - layer))


def inspect(model: Any, *, budget: Amount = 0.2, max_new_tokens: int = 32, **inputs: Any) -> Inspection:
    """Measure where the stock model looks in one prompt, and how much of that a cache method keeps.

    The prompt is run twice. If the model has a plan, that plan is not used, and is restored afterwards.

    Args:
        model: A model of a supported family.
        budget: The SnapKV budget at which to measure the hit rate. Give a count, or a fraction of the prompt.
        max_new_tokens: The most tokens of the answer whose attention is measured.
        **inputs: The processor's output for one prompt, including its `input_ids`.

    Returns:
        The figures, with methods that plot them.

    Example:
        ```python
        found = inspect(model, **inputs)
        found.attention_map(image, processor, layer=2).save("map.png")
        ```
    """
    ids = inputs.get("input_ids")
    if ids is None or len(ids) != 1:
        raise InputError("inspect takes the processor's output for one prompt, with its input_ids")
    if budget == 1.0:
        raise OptionError("budget=1.0 keeps everything, so there is no hit rate to find")
    tokens = whole_number("max_new_tokens", max_new_tokens, least=2)

    def run(method: CacheMethod, **settings: Any) -> Any:
        with pruned(model, method):
            plain = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
            output = model.generate(**{"use_cache": True, **inputs}, **settings, **plain)
        return output[CACHE_KEYWORD]

    selected = run(SnapKV(budget=budget), max_new_tokens=1)
    (row,), length = selected.report.rows, selected.state.lengths[0]
    if not row.images:
        raise InputError("this prompt holds no image to inspect")
    masses = []  # by forward and then layer with attention: [kv_heads, prompt tokens]

    def observe(attention: Attention) -> None:
        new = attention.queries.shape[2]
        masses.append(attention.mass_by_position(torch.arange(new) == new - 1, length))

    with observing(observe):
        run(SnapKV(budget=1.0), max_new_tokens=tokens, min_new_tokens=2, prefill_chunk_size=None)
    layers = selected.state.layers
    attending = [x.index for x in layers if not x.is_recurrent]
    attention = {layer: torch.stack(masses[i :: len(attending)]) for i, layer in enumerate(attending)}
    is_image = torch.zeros(length, dtype=torch.bool)
    is_image[[position for image in row.images for position in image.kept_positions]] = True
    of_prompt = {layer: own[0].mean(dim=0) for layer, own in attention.items()}
    return Inspection(
        image_share=tuple(
            None if x.is_recurrent else float(of_prompt[x.index][is_image].sum()) for x in layers
        ),
        image_token_share=float(is_image.float().mean()),
        hit_rate=tuple(
            None
            if x.is_recurrent
            else _hit_rate(attention[x.index][1:], selected.layers[x.source].positions[0].cpu())
            for x in layers
        ),
        budget=row.budget,
        _attention=of_prompt,
        _images=row.images,
    )


def _hit_rate(attention: Tensor, kept: Tensor) -> float | None:
    """`attention` is [answer tokens, heads, prompt tokens], and `kept` [heads, entries]."""
    strong = attention >= STRONG_ATTENTION
    is_kept = torch.zeros_like(strong[0]).scatter_(1, kept, True)
    return float((strong & is_kept).sum() / strong.sum()) if strong.any() else None
