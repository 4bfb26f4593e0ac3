"""Opening a video file as frames evenly spaced in time."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from PIL import Image

from vlmprune.errors import InputError, OptionError, warn
from vlmprune.io.formats import unsupported
from vlmprune.io.limits import MAX_FRAME_EDGE, MAX_FRAME_PIXELS, MAX_FRAMES, Extent, check_size
from vlmprune.io.timeline import Timeline, ogg_is_truncated, read_timeline
from vlmprune.plan.options import whole_number

DEFAULT_FRAMES = 8
OTHER_FORMATS = {
    **dict.fromkeys((".mpg", ".mpeg", ".mpe", ".vob"), "an MPEG program stream"),
    **dict.fromkeys((".ts", ".mts", ".m2ts", ".m2t"), "an MPEG transport stream"),
    **dict.fromkeys((".m1v", ".m2v"), "a raw MPEG video stream"),
    **dict.fromkeys((".h264", ".264"), "a raw H.264 stream"),
    **dict.fromkeys((".h265", ".265", ".hevc"), "a raw H.265 stream"),
    **dict.fromkeys((".mjpeg", ".mjpg"), "a raw Motion JPEG stream"),
    **dict.fromkeys((".rm", ".rmvb"), "a RealMedia video"),
    ".flv": "a Flash video",
    ".mxf": "an MXF video",
    ".dv": "a DV video",
    ".y4m": "a YUV4MPEG video",
    ".ivf": "an IVF video",
    ".nut": "a NUT video",
    ".wtv": "a Windows TV recording",
}
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".f4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".divx"),
    *(".wmv", ".asf", ".ogv", ".ogm", *OTHER_FORMATS),
)
WANTED = "an MP4, M4V, MOV, 3GP, MKV, WebM, AVI, WMV, ASF or Ogg (OGV) video"
# Not all that FFmpeg knows: a playlist would have it open other files, or the network, and PyAV can crash
# on MPEG streams, whose tracks are found as they are read.
CONTAINERS = "mov,matroska,avi,asf,ogg"
# FFmpeg decodes frames as it opens a file, and a frame may be larger than the header says. It pads rows.
DECODER_OPTIONS = {"max_pixels": str(round(1.05 * MAX_FRAME_PIXELS))}
SEEK_BEYOND = 250  # frames; for a shorter way, decoding on is as quick
TICKS_PER_SECOND = 1000


@dataclass(frozen=True)
class Video:
    frames: tuple[Image.Image, ...]
    indices: tuple[int, ...]
    total_frames: int
    fps: float
    times: tuple[float, ...] | None = None  # in seconds, where the rate varies and `fps` is only its mean

    def _picked(self, numbers: Sequence[int]) -> "Video":
        return replace(
            self,
            frames=tuple(self.frames[i] for i in numbers),
            indices=tuple(self.indices[i] for i in numbers),
            times=self.times and tuple(self.times[i] for i in numbers),
        )

    def lengthened(self, frames: int) -> "Video":
        """With its last frame repeated, if it has fewer."""
        return self._picked([min(i, len(self.frames) - 1) for i in range(max(frames, len(self.frames)))])

    def thinned(self, share: float) -> "Video":
        return self._picked(_middles(len(self.frames), max(1, round(share * len(self.frames)))))

    def metadata(self) -> dict[str, Any]:
        """From which processors write timestamps into the prompt."""
        if self.times is not None:  # They divide a frame's number by the rate, so they get a steady clock's.
            ticks = tuple(round(time * TICKS_PER_SECOND) for time in self.times)
            length = round(self.total_frames / self.fps * TICKS_PER_SECOND)
            return Video(self.frames, ticks, length, float(TICKS_PER_SECOND)).metadata()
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
    """What a player shows in the middle of each of `frames` equal parts of time; all of a shorter video."""
    return VideoFile(path, frames).decode()


class VideoFile:
    """A video whose frames have been chosen, and not yet decoded."""

    def __init__(self, path: str | os.PathLike[str], frames: int) -> None:
        self.name, wanted = os.fspath(path), frame_count(frames)
        with self._opened() as (file, container):
            size = _frame_size(container, self.name)
            self._timeline = read_timeline(container, self.name)
            is_ogg = container.format.name == "ogg"
            self._is_truncated = self._timeline.is_truncated or (is_ogg and ogg_is_truncated(file))
        self._indices, self._times = _choose(self._timeline, wanted)
        if not self._indices:
            raise self._damaged()
        self.extent = Extent(*size, len(self._indices))

    def decode(self) -> Video:
        timeline, indices, times = self._timeline, self._indices, self._times
        distinct = sorted(set(indices))  # A frame that is shown for long may fill several parts.
        with self._opened() as (_, container):
            images = dict(zip(distinct, _decode(container, timeline.stamps, distinct), strict=False))
        if len(images) < len(distinct):
            raise self._damaged()
        if self._is_truncated:
            held = f"the {timeline.duration:.1f} s that it holds"
            warn(f"{self.name} seems truncated: frames are taken from {held}")
        total = len(timeline.starts)
        fps = timeline.fps if times is None else total / timeline.duration
        return Video(tuple(images[i] for i in indices), tuple(indices), total, fps, times)

    @contextmanager
    def _opened(self) -> Iterator[tuple[BinaryIO, Any]]:
        import av

        try:
            with (
                open(os.path.expanduser(self.name), "rb") as file,
                _open_container(file, self.name) as opened,
            ):
                yield file, opened
        except av.FFmpegError:
            raise self._damaged() from None
        except OSError as error:
            raise InputError(f"cannot open video {self.name}: {error.strerror}") from None

    def _damaged(self) -> InputError:
        return InputError(f"{self.name} is truncated or damaged: not all of its frames can be read")


def _open_container(file: BinaryIO, name: str) -> Any:
    import av

    try:
        return av.open(file, "r", options={"format_whitelist": CONTAINERS, **DECODER_OPTIONS})
    except (av.FFmpegError, OSError) as error:
        suffix = os.path.splitext(name)[1].lower()
        # This code means that FFmpeg knows the format, and that it is none of ours.
        if error.errno == errno.EINVAL and suffix in OTHER_FORMATS and os.fstat(file.fileno()).st_size:
            raise InputError(
                f"{name} is {OTHER_FORMATS[suffix]} ({suffix}), which is not read: convert it to MP4 or MKV"
            ) from None
        raise unsupported(name, WANTED) from None


def _frame_size(container: Any, name: str) -> tuple[int, int]:
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise InputError(f"{name} holds no video track that can be decoded")
    stream = container.streams.video[0]
    if not (stream.width and stream.height):
        raise InputError(
            f"{name} is damaged, or its frames are over the limit of {MAX_FRAME_PIXELS:,} pixels"
        )
    check_size(name, stream.width, stream.height, is_frame=True)
    return _shown_size(stream, stream)


def _choose(timeline: Timeline, wanted: int) -> tuple[list[int], tuple[float, ...] | None]:
    """The frames' numbers, and their times unless those follow from the numbers."""
    total = len(timeline.starts)
    if timeline.is_constant:
        return _middles(total, wanted), None
    if total <= wanted:
        return list(range(total)), tuple(timeline.starts)
    times = tuple((i + 0.5) * timeline.duration / wanted for i in range(wanted))
    return [timeline.frame_at(time) for time in times], times


def _decode(container: Any, times: list[int | None], indices: list[int]) -> Iterator[Image.Image]:
    stream = container.streams.video[0]
    stream.codec_context.options = dict(DECODER_OPTIONS)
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


def _shown_size(frame: Any, stream: Any) -> tuple[int, int]:
    """No model sees more than `MAX_FRAME_EDGE`, and many larger frames would not fit in memory."""
    width = frame.width * float(stream.sample_aspect_ratio or 1)
    scale = min(1.0, MAX_FRAME_EDGE / max(width, frame.height))
    return max(1, round(width * scale)), max(1, round(frame.height * scale))


def _as_shown(frame: Any, stream: Any) -> Image.Image:
    width, height = _shown_size(frame, stream)
    image: Image.Image = frame.to_image(width=width, height=height)
    return image.rotate(frame.rotation, expand=True)  # phones store upright video on its side
