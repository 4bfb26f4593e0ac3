"""Opening a video file as evenly spaced frames."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from vlmprune.errors import InputError, OptionError
from vlmprune.io.images import check_size
from vlmprune.options import whole_number

DEFAULT_FRAMES, MAX_FRAMES = 8, 1024
MAX_VIDEO_FRAMES = 2_000_000  # 18 hours at 30 a second
MAX_FRAME_EDGE = 2048  # no model sees more, and a thousand 8K frames would not fit in memory
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".flv", ".wmv", ".ogv")
# Not all that FFmpeg knows: a playlist would have it open other files, or the network, and PyAV can crash
# on MPEG streams, whose tracks are found as they are read.
CONTAINERS = "mov,matroska,avi,asf,ogg"
SEEK_BEYOND = 250  # frames; for a shorter way, decoding on is as quick


@dataclass(frozen=True)
class Video:
    frames: tuple[Image.Image, ...]
    indices: tuple[int, ...]
    total_frames: int
    fps: float

    def _picked(self, numbers: Sequence[int]) -> "Video":
        return replace(
            self,
            frames=tuple(self.frames[i] for i in numbers),
            indices=tuple(self.indices[i] for i in numbers),
        )

    def lengthened(self, frames: int) -> "Video":
        """With its last frame repeated, if it has fewer."""
        return self._picked([min(i, len(self.frames) - 1) for i in range(max(frames, len(self.frames)))])

    def thinned(self, share: float) -> "Video":
        return self._picked(_middles(len(self.frames), max(1, round(share * len(self.frames)))))

    def metadata(self) -> dict[str, Any]:
        """From which processors write timestamps into the prompt."""
        return {
            "total_num_frames": self.total_frames,
            "fps": self.fps,
            "duration": self.total_frames / self.fps,
            "frames_indices": list(self.indices),
        }


def _middles(length: int, parts: int) -> list[int]:
    parts = min(parts, length)
    return [(2 * i + 1) * length // (2 * parts) for i in range(parts)]


def is_video(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(VIDEO_SUFFIXES)


def frame_count(frames: object) -> int:
    if (count := whole_number("frames", frames, least=1)) > MAX_FRAMES:
        raise OptionError(f"frames may be {MAX_FRAMES} at most, not {count}")
    return count


def open_video(path: str | os.PathLike[str], frames: int = DEFAULT_FRAMES) -> Video:
    """The middle frame of each of `frames` equal parts, as a player shows it; all of a shorter video."""
    import av

    name, wanted = os.fspath(path), frame_count(frames)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            with av.open(file, "r", options={"format_whitelist": CONTAINERS}) as container:
                times, fps = _survey(container, name)
            indices = _middles(len(times), wanted)
            file.seek(0)
            with av.open(file, "r", options={"format_whitelist": CONTAINERS}) as container:
                images = tuple(_decode(container, times, indices))
    except av.FFmpegError:
        raise InputError(
            f"{name} is damaged, or is not an MP4, MOV, MKV, WebM, AVI, WMV or Ogg video"
        ) from None
    except OSError as error:
        raise InputError(f"cannot open video {name}: {error.strerror}") from None
    if not images or len(images) < len(indices):
        raise InputError(f"{name} is truncated or damaged: not all of its frames can be read")
    return Video(images, tuple(indices), len(times), fps)


def _survey(container: Any, name: str) -> tuple[list[int | None], float]:
    """Each frame's timestamp, read without decoding, as headers often miscount."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise InputError(f"{name} holds no video track that can be decoded")
    stream, times = container.streams.video[0], []
    if stream.width and stream.height:
        check_size(name, stream.width, stream.height)
    for packet in container.demux(stream):
        if packet.size and not packet.is_discard:
            times.append(packet.pts)
        if len(times) > MAX_VIDEO_FRAMES:
            raise InputError(f"{name} is too long: the limit is {MAX_VIDEO_FRAMES:,} frames")
    return times if None in times else sorted(times), float(stream.average_rate or stream.guessed_rate or 25)


def _decode(container: Any, times: list[int | None], indices: list[int]) -> Iterator[Image.Image]:
    stream = container.streams.video[0]
    can_seek = None not in times and container.format.name.startswith(("mov", "matroska"))
    decoded, position = container.decode(stream), 0
    for index in indices:
        if can_seek and index - position > SEEK_BEYOND:
            container.seek(times[index], stream=stream)
            decoded = container.decode(stream)
        for frame in decoded:
            position += 1
            if frame.pts >= times[index] if can_seek else position > index:
                position = index + 1
                yield _as_shown(frame, stream)
                break


def _as_shown(frame: Any, stream: Any) -> Image.Image:
    width = frame.width * float(stream.sample_aspect_ratio or 1)
    scale = min(1.0, MAX_FRAME_EDGE / max(width, frame.height))
    size = {"width": max(1, round(width * scale)), "height": max(1, round(frame.height * scale))}
    image: Image.Image = frame.to_image(**size)
    return image.rotate(frame.rotation, expand=True)  # phones store upright video on its side
