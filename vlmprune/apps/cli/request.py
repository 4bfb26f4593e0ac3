"""The model and the request that a command's arguments name."""

import argparse
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from PIL import Image

from vlmprune.apps.cli.arguments import DEFAULT_PROMPT
from vlmprune.apps.cli.output import quiet_libraries
from vlmprune.errors import InputError, OptionError
from vlmprune.io.documents import PAGED_SUFFIXES
from vlmprune.io.images import SAMPLE_IMAGE
from vlmprune.io.limits import check_context, check_image_count
from vlmprune.io.load_options import LoadOptions
from vlmprune.io.video import DEFAULT_FRAMES, Video, is_video
from vlmprune.io.visuals import VisualFile, extents_of, split_pages, with_pages, within_limits

Visual = Image.Image | Video
DEFAULT_EDGE, SMALL_EDGE = 1024, 512  # for SmolVLM-256M, whose own 2048 is slow on a CPU


def check_prompt(prompt: str | None) -> None:
    if prompt is None:
        return
    if not prompt.strip():
        raise InputError("the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError("the prompt is not valid UTF-8")


class Visuals(Sequence[Visual]):
    """A request's images and videos. They are decoded at first use, so that a model can refuse them first."""

    def __init__(self, files: Sequence[VisualFile]) -> None:
        self._files, self.extents = files, extents_of(files)

    @cached_property
    def _decoded(self) -> list[Visual]:
        return [visual for file in self._files for visual in file.decode()]

    def __len__(self) -> int:
        return len(self.extents)

    def __getitem__(self, index: Any) -> Any:
        return self._decoded[index]

    def __iter__(self) -> Iterator[Visual]:
        return iter(self._decoded)  # the inherited method would take a decoder's IndexError for the end


def visuals_from(arguments: argparse.Namespace) -> Visuals:
    """Of one request. With no files, the bundled photograph."""
    names: Sequence[str] = arguments.images or [str(SAMPLE_IMAGE)]
    check_image_count(len(names), f"{len(names)} images were given")
    if arguments.frames is not None and not any(map(is_video, names)):
        raise OptionError("--frames is for video files, and none was given")
    check_document_flags(arguments, names)
    references = []
    for name in names:
        if os.path.isdir(os.path.expanduser(name)):
            raise InputError(f"{name} is a directory: run --each answers each file in one")
        path, own = split_pages(name)
        references.append(with_pages(path, own or arguments.pages))
    frames = arguments.frames or DEFAULT_FRAMES
    return Visuals(within_limits(VisualFile(x, frames, arguments.dpi) for x in references))


def check_document_flags(arguments: argparse.Namespace, names: Sequence[str]) -> None:
    paths = [split_pages(name)[0].lower() for name in names]
    if arguments.dpi is not None and not any(path.endswith(".pdf") for path in paths):
        raise OptionError("--dpi is for PDF files, and none was given")
    if arguments.pages is not None and not any(path.endswith(PAGED_SUFFIXES) for path in paths):
        raise OptionError("--pages is for PDF, TIFF and HEIC files, and none was given")


class ChosenModel:
    def __init__(
        self,
        arguments: argparse.Namespace,
        visuals: Visuals | None = None,
        small: bool = False,
        joins_processes: bool = False,
    ) -> None:
        self.options = LoadOptions.among(vars(arguments))
        quiet_libraries()
        from vlmprune.io.loading import Checkpoint, pick_device, pick_dtype  # slow, so after the quick checks
        from vlmprune.io.loading.processes import join_processes
        from vlmprune.models.idefics3 import is_smolvlm_256m

        self.name, self.device_map = arguments.model, arguments.device_map
        self.processes: Any  # accelerate's state, if there are several
        self.processes, self.device = (
            join_processes(arguments.device) if joins_processes else (None, pick_device(arguments.device))
        )
        pick_dtype(arguments.dtype, self.device)  # a bad name should not wait for a download
        self.longest_edge, extents = arguments.longest_edge, visuals.extents if visuals else []
        self.checkpoint = Checkpoint.open(self.name, self.longest_edge, self.options)
        if self.longest_edge is None and is_smolvlm_256m(self.checkpoint.config):
            is_small = small or any(x.frames for x in extents)
            self.longest_edge = SMALL_EDGE if is_small else DEFAULT_EDGE
            self.checkpoint.family.set_longest_edge(self.checkpoint.processor, self.longest_edge)
        check_context(self.checkpoint.processor, self.checkpoint.config, extents)
        self.dtype = self.checkpoint.dtype_for(arguments.dtype, self.device)

    def prompt(self, given: str | None) -> str:
        return next(x for x in (given, self.checkpoint.page_prompt, DEFAULT_PROMPT) if x is not None)

    def inputs(self, visuals: Sequence[Visual], prompt: str | None) -> Any:
        from vlmprune.io.chat import placed

        return placed(self.checkpoint.inputs(visuals, self.prompt(prompt)), self.device, self.dtype)

    def load(self) -> Any:
        return self.checkpoint.load(self.device, self.dtype, self.device_map)

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            **self.options.given(),
        }

    def seen_images(self, visuals: Sequence[Visual]) -> list[Image.Image]:
        """One for each image of a report: some encoders make one of every two frames."""
        from vlmprune.io.chat import takes_video

        processor = self.checkpoint.processor
        step = getattr(processor.video_processor, "temporal_patch_size", 1) if takes_video(processor) else 1
        return [
            x
            for visual in visuals
            for x in (visual.frames[::step] if isinstance(visual, Video) else [visual])
        ]
