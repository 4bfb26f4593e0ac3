"""A request must keep to these limits, which are checked before anything is decoded or tokenised.

| What                                           | Limit                                               |
|------------------------------------------------|-----------------------------------------------------|
| Images, pages and videos                       | 64                                                  |
| Pixels of all images, pages and sampled frames | 320 million, which is six 50-megapixel photos       |
| Pixels of the pages of documents among them    | 200 million, which is 51 A4 pages at 200 dpi        |
| Sampled frames of all videos                   | 1,024, each scaled down to 2,048 pixels a side      |
| One image or page                              | 150 million pixels, and an aspect ratio of 200 to 1 |
| One frame as a video stores it                 | 35,651,584 pixels (8192x4352)                       |
| One image or document file                     | 2 GB and 10,000 pages                               |
| Text                                           | 12 characters a token of context, 500,000 at least  |
| Parts of all messages                          | 10,000                                              |
| Tokens of the text and images                  | The model's context                                 |

`run --each` makes one request of each page. The items of a benchmark are exempt from the totals of pixels and
frames, and may be 8 times as long as the context, because the unpruned model would be given them too.
The demo also allows only 8 images, 50 MB for each file, and 4,000 characters. The server also limits the
bytes of all of a request's files together to `--max-request-mb`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from inspect import signature
from typing import Any, NamedTuple

from vlmprune.errors import InputError

MAX_IMAGES = 64
MAX_TOTAL_PIXELS = 320_000_000
MAX_TOTAL_PAGE_PIXELS = 200_000_000  # lower, because a document of a few kilobytes can ask for all of them
MAX_PIXELS = 150_000_000
MAX_ASPECT_RATIO = 200  # processors scale a strip's short side up, and the long side with it
MAX_FRAMES, MAX_FRAME_EDGE = 1024, 2048
MAX_FRAME_PIXELS = 8192 * 4352  # the most that H.264, H.265 and AV1 define; a decoder holds many such frames
MAX_PAGES, MAX_FILE_BYTES = 10_000, 2_000_000_000
MAX_PARTS = 10_000
# Prose and code have 3 to 6 characters for each token. The floor leaves room for long runs of spaces.
MAX_CHARACTERS_PER_TOKEN, LEAST_CHARACTER_LIMIT = 12, 500_000
MAX_DEMO_IMAGES, MAX_DEMO_MEGABYTES, MAX_DEMO_CHARACTERS = 8, 50, 4000
MAX_OVERRUN = 8  # times the context, for a benchmark item

PIECE_CHARACTERS = 20_000  # a long text is first tokenised in pieces of this length
TOKENS_PER_CUT = 32  # more than cutting a text in two can add to its tokens
SEND_LESS = "use fewer or smaller images, fewer pages or fewer frames"
SHORTEN = "use fewer or smaller images, fewer frames, or less text"


class Extent(NamedTuple):
    """The size that an image, a page or a video's frames will have once decoded."""

    width: int
    height: int
    frames: int = 0  # how many are sampled, if it is a video
    is_page: bool = False

    @property
    def pixels(self) -> int:
        return self.width * self.height * max(1, self.frames)


def check_size(name: str, width: int, height: int, is_frame: bool = False) -> None:
    most = MAX_FRAME_PIXELS if is_frame else MAX_PIXELS
    if width * height > most:
        raise InputError(f"{name} is too large at {width}x{height}: the limit is {most:,} pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(f"{name} is too thin at {width}x{height}: the limit is {MAX_ASPECT_RATIO} to 1")


def check_image_count(count: int, found: str, advice: str = SEND_LESS) -> None:
    """`found` starts the message, and `advice` ends it."""
    if count > MAX_IMAGES:
        raise InputError(f"{found}, and the limit for one request is {MAX_IMAGES}: {advice}")


def check_totals(extents: Sequence[Extent], advice: str = SEND_LESS) -> None:
    """Refuse the images, pages and videos of a request, or those seen so far, if they are too much."""
    check_image_count(len(extents), f"the files hold at least {len(extents)} images or pages", advice)
    for total, unit, most in (
        (sum(x.frames for x in extents), "video frames", MAX_FRAMES),
        (sum(x.pixels for x in extents if x.is_page), "pixels of document pages", MAX_TOTAL_PAGE_PIXELS),
        (sum(x.pixels for x in extents), "pixels", MAX_TOTAL_PIXELS),
    ):
        if total > most:
            raise InputError(
                f"the request has at least {total:,} {unit}, and the limit for one request is {most:,}: "
                f"{advice}"
            )


def context_length(config: Any) -> int:
    """`config` is the decoder's."""
    rope = getattr(config, "rope_parameters", None) or {}
    stretch = rope.get("factor", 1) if rope.get("rope_type") in ("linear", "dynamic") else 1
    return int(config.max_position_embeddings * stretch)


def check_text_length(characters: int, config: Any, overrun: int = 1) -> None:
    """Refuse a text that is far too long for the model with this `config`, without tokenising it."""
    context = context_length(config.text_config)
    most = max(LEAST_CHARACTER_LIMIT, MAX_CHARACTERS_PER_TOKEN * context * overrun)
    if characters > most:
        raise InputError(
            f"the text has {characters:,} characters, and the limit is {most:,} for this model, "
            f"whose context holds {context:,} tokens: use less text"
        )


def check_part_count(parts: int) -> None:
    if parts > MAX_PARTS:
        raise InputError(
            f"the messages have {parts:,} parts, and the limit is {MAX_PARTS:,}: join some, or leave some out"
        )


def check_context(
    processor: Any, config: Any, extents: Sequence[Extent], prompt: str = "", overrun: int = 1
) -> None:
    """Refuse a request that is sure to overflow the context, before the processor spends memory on it.

    A long prompt is tokenised piece by piece, and only until it overflows. A short one is not counted, so a
    request that passes may still prove too long.
    """
    context, tokens = context_length(config.text_config), least_visual_tokens(processor, extents)
    if len(prompt) > PIECE_CHARACTERS:
        tokens -= sum(max(1, x.frames) for x in extents)  # their placeholders are counted with the text
        for start in range(0, len(prompt), PIECE_CHARACTERS):
            if tokens > context * overrun:
                break
            piece = prompt[start : start + PIECE_CHARACTERS]
            ids = processor.tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            tokens += len(ids) - TOKENS_PER_CUT
    if tokens > context * overrun:
        raise InputError(f"{overflow(f'at least {tokens:,}', context)}: {SHORTEN}")


def overflow(tokens: str, context: int) -> str:
    return f"the prompt and its images make {tokens} tokens, and the model's limit is {context:,}"


def least_visual_tokens(processor: Any, extents: Sequence[Extent]) -> int:
    """A lower bound on the tokens that the processor makes of the images and videos of one conversation."""
    videos = getattr(processor, "video_processor", None)
    images = Counter[tuple[int, int]]()
    tokens = 0
    for width, height, frames, _ in extents:
        if frames and videos is not None:
            tokens += _video_tokens(processor, *frame_size_for(videos, width, height), frames)
        else:
            images[width, height] += max(1, frames)
    if images.total() > 1 and hasattr(processor, "vision_aspect_ratio"):
        # LLaVA-OneVision tiles an image only if it is alone, which its own count overlooks.
        return tokens + images.total() * int(processor.num_image_tokens)
    return tokens + sum(count * _image_tokens(processor, *size) for size, count in images.items())


def frame_size_for(video_processor: Any, width: int, height: int) -> tuple[int, int]:
    """The size at which frames are given to the processor, which `max_pixels` may have bounded."""
    scale = min(1, math.sqrt(getattr(video_processor, "most_frame_pixels", math.inf) / (width * height)))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _image_tokens(processor: Any, width: int, height: int) -> int:
    images = processor.image_processor
    if getattr(images, "do_resize", True) is False:  # the counts assume that it resizes
        return 0
    if type(images).__name__.startswith("SiglipImage") and getattr(processor, "patch_size", None):
        return int(images.size["height"] // processor.patch_size) ** 2  # LLaVA's count needs a crop size
    return _counted(processor, "image", width, height)


def _video_tokens(processor: Any, width: int, height: int, frames: int) -> int:
    videos, name = processor.video_processor, type(processor).__name__
    if name == "InternVLProcessor":  # this and the next count no videos
        return frames * int(processor.image_seq_length)
    if name == "LlavaNextVideoProcessor" and processor.patch_size:
        return frames * int(videos.crop_size["height"] // processor.patch_size // 2) ** 2
    if getattr(videos, "do_resize", True) is False or getattr(videos, "cap_pixels_per_frame", False):
        return 0  # Qwen2-VL's count overlooks that cap
    return _counted(processor, "video", width, height, frames)


def _counted(processor: Any, kind: str, width: int, height: int, *frames: int) -> int:
    """The processor's count for an image or a video, or 0 if it has none.

    It is the lower count of both orientations, because the pixels may yet be turned upright.
    """
    sizes = {f"{kind}_sizes": [[*frames, height, width], [*frames, width, height]]}
    try:
        count = processor._get_num_multimodal_tokens
        # Gemma 4's in transformers 5.17 would store an unknown argument in its class's defaults, for good.
        if f"{kind}_sizes" not in signature(count).parameters:
            return 0
        return int(min(getattr(count(**sizes), f"num_{kind}_tokens")))
    except Exception:  # The method is private, and some processors lack it or fail in it.
        return 0
