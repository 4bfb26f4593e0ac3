"""The model and the request that a command's arguments name."""

import argparse
from collections.abc import Sequence
from typing import Any

from PIL import Image

from vlmprune.cli.arguments import DEFAULT_MODEL
from vlmprune.cli.output import quiet_libraries
from vlmprune.errors import InputError, OptionError
from vlmprune.io.chat import Part, placed, takes_video
from vlmprune.io.images import SAMPLE_IMAGE, open_picture
from vlmprune.io.video import DEFAULT_FRAMES, Video, is_video, open_video

MAX_IMAGES = 64
DEFAULT_EDGE, SMALL_EDGE = 1024, 512  # for the default model, whose own 2048 is slow on a CPU


def check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise InputError("the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError("the prompt is not valid UTF-8")


def open_visuals(paths: Sequence[str], frames: int | None) -> list[Image.Image | Video]:
    """With no paths, the bundled photograph."""
    if len(paths) > MAX_IMAGES:
        raise InputError(f"{len(paths)} images were given, and the limit is {MAX_IMAGES}")
    if frames is not None and not any(map(is_video, paths)):
        raise OptionError("--frames is for video files, and none was given")
    named = paths or [str(SAMPLE_IMAGE)]
    return [open_video(x, frames or DEFAULT_FRAMES) if is_video(x) else open_picture(x) for x in named]


class ChosenModel:
    def __init__(
        self, arguments: argparse.Namespace, visuals: Sequence[Part] = (), small: bool = False
    ) -> None:
        quiet_libraries()
        from vlmprune.io.loading import Checkpoint, pick_device, pick_dtype  # slow, so after the quick checks

        self.name, self.device_map = arguments.model, arguments.device_map
        self.device = pick_device(arguments.device)
        pick_dtype(arguments.dtype, self.device)  # a bad name should not wait for a download
        default_edge = SMALL_EDGE if small or any(isinstance(x, Video) for x in visuals) else DEFAULT_EDGE
        edge = arguments.longest_edge or (default_edge if self.name == DEFAULT_MODEL else None)
        self.longest_edge, self.checkpoint = edge, Checkpoint.open(self.name, edge)
        self.dtype = self.checkpoint.dtype_for(arguments.dtype, self.device)

    def inputs(self, visuals: Sequence[Part], prompt: str) -> Any:
        return placed(self.checkpoint.inputs(visuals, prompt), self.device, self.dtype)

    def load(self) -> Any:
        return self.checkpoint.load(self.device, self.dtype, self.device_map)

    def describe(self) -> dict[str, str]:
        return {
            "model": self.name,
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def seen_images(self, visuals: Sequence[Image.Image | Video]) -> list[Image.Image]:
        """One for each image of a report: some encoders make one of every two frames."""
        processor = self.checkpoint.processor
        step = getattr(processor.video_processor, "temporal_patch_size", 1) if takes_video(processor) else 1
        return [
            x
            for visual in visuals
            for x in (visual.frames[::step] if isinstance(visual, Video) else [visual])
        ]
