"""The share of an image's patches that each rule keeps before Qwen3-VL's encoder. It needs no weights.

python benchmarks/kept_patches.py manual.pdf charts/ --skip 50
"""

import argparse
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import Qwen2VLImageProcessor

from vlmprune import Ink, PixelPrune, open_pages
from vlmprune.models.patch_layout import PatchLayout

LAYOUT = PatchLayout(patch=16, merge=2)
RULES = {
    "pixelprune": PixelPrune(),
    "pixelprune tolerance=0.05": PixelPrune(tolerance=0.05),
    "ink": Ink(),
    "ink blank=0.01": Ink(blank=0.01),
}


def images_in(source: Path) -> Iterator[Image.Image]:
    for path in sorted(source.iterdir()) if source.is_dir() else [source]:
        yield from open_pages(path)


def on_paper(image: Image.Image, grain: float) -> Image.Image:
    """Greyer, and with Gaussian noise of so many levels in 255."""
    noise = np.random.default_rng(0).normal(0, grain, (image.height, image.width, 1))
    return Image.fromarray((0.85 * np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+", help="documents, or folders of images")
    parser.add_argument("--skip", type=int, default=0, help="the first images of each to leave out")
    parser.add_argument("--max-pixels", type=int, default=2048 * 32**2)
    parser.add_argument("--grain", type=float, default=0, help="noise to add, in levels of 255")
    arguments = parser.parse_args()
    size = {"shortest_edge": 256**2, "longest_edge": arguments.max_pixels}
    processor = Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3, size=size)

    for source in arguments.sources:
        shares: dict[str, list[float]] = {name: [] for name in RULES}
        for image in islice(images_in(source), arguments.skip, None):
            inputs = processor(
                on_paper(image, arguments.grain) if arguments.grain else image, return_tensors="pt"
            )
            rows, columns = (inputs["image_grid_thw"][0, 1:] // LAYOUT.merge).tolist()
            pixels = LAYOUT.planes(inputs["pixel_values"][None], (rows, columns))[:, None]
            for name, rule in RULES.items():
                shares[name].append(
                    1 - float(rule.dropped(pixels, LAYOUT.patch * LAYOUT.merge).float().mean())
                )
        print(f"{source}: {len(shares['ink'])} images")
        for name, values in shares.items():
            if values:
                print(f"  {name}: {np.mean(values):.0%} ({min(values):.0%} to {max(values):.0%})")


if __name__ == "__main__":
    main()
