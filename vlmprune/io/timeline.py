"""When each frame of a video is shown, and whether the file ends early. Nothing is decoded to tell."""

import os
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low
from typing import Any, BinaryIO

from vlmprune.errors import InputError

MAX_VIDEO_FRAMES = 2_000_000  # 18 hours at 30 a second
LEAST_SLACK = 0.25  # seconds; clocks are rounded, and a cut between key frames drops a few frames
RATE_SLACK = 0.002  # Headers often say 30 frames a second for 29.97.
LONGEST_OGG_PAGE = 65_307


@dataclass(frozen=True)
class Timeline:
    stamps: list[int | None]  # on the stream's own clock, to seek by
    starts: list[float]  # in seconds from the first frame
    duration: float
    fps: float  # as the header states it
    is_constant: bool  # whether a frame's number and `fps` give its time
    is_truncated: bool

    def frame_at(self, seconds: float) -> int:
        return bisect_right(self.starts, seconds) - 1


def read_timeline(container: Any, name: str) -> Timeline:
    """From the packets of the first video track, as headers often miscount."""
    stream = container.streams.video[0]
    fps, tick = float(stream.average_rate or stream.guessed_rate or 25), float(stream.time_base)
    stamps, clock = [], []
    last, file_end = (float("-inf"), 0), 0.0  # The last frame's time and length, and the longest track's end.
    for packet in container.demux():
        if not packet.size or packet.is_discard:
            continue
        time = packet.dts if packet.pts is None else packet.pts
        if time is not None:
            file_end = max(file_end, (time + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream.index == stream.index:
            stamps.append(packet.pts)
            clock.append(time)
            last = last if time is None else max(last, (time, packet.duration or 0))
            if len(stamps) > MAX_VIDEO_FRAMES:
                raise InputError(f"{name} is too long: the limit is {MAX_VIDEO_FRAMES:,} frames")
    stamps = stamps if None in stamps else sorted(stamps)
    if None in clock or len(set(clock)) < min(2, len(clock)) or not clock:  # It has no clock to go by.
        return Timeline(stamps, [i / fps for i in range(len(clock))], len(clock) / fps, fps, True, False)

    clock.sort()
    starts = [(time - clock[0]) * tick for time in clock]
    gaps = [b - a for a, b in pairwise(starts)] + [last[1] * tick] * bool(last[1])
    usual = median_low(gaps or [1 / fps])
    duration, slack = starts[-1] + (last[1] * tick or usual), max(LEAST_SLACK, 1.01 * usual)
    is_constant = len(starts) == 1 or all(
        abs(time - i / fps) <= slack + RATE_SLACK * time for i, time in enumerate([*starts, duration])
    )
    missing = _missing_seconds(container, duration, max(file_end, clock[0] * tick + duration))
    return Timeline(stamps, starts, duration, fps, is_constant, missing > slack)


def _missing_seconds(container: Any, duration: float, file_end: float) -> float:
    """How much more the header promises than the file holds."""
    stream, kind = container.streams.video[0], container.format.name
    if kind.startswith("mov"):
        return float((stream.duration or 0) * stream.time_base - duration)
    if kind == "avi":  # FFmpeg shortens the duration to fit the file, but leaves the count.
        return float(stream.frames * stream.time_base - file_end)
    if kind == "asf" and container.duration is None:  # FFmpeg drops it if the file is not of the stated size.
        return float("inf")
    return float((container.duration or 0) / 1e6 - file_end)


def ogg_is_truncated(file: BinaryIO) -> bool:
    """Ogg states no length, but flags the last page of a track."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - LONGEST_OGG_PAGE))
    page = file.read().rpartition(b"OggS\x00")[2]  # Its flags come first, and a table of sizes at 21.
    if len(page) < 22 or not page[0] & 0b100:
        return True
    return len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])
