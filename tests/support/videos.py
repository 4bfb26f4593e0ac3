"""Small video files."""

from fractions import Fraction

import av
import numpy as np


def write_video(path, length, codec="libx264", rate=25, ticks=None, sound_seconds=0, options=None):
    """Frame n shows n in binary, as ten stripes with the lowest bit on the left.

    It starts at `ticks[n] / rate` seconds, or else at `n / rate`.
    """
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, width=80, height=48, pix_fmt="yuv420p")
        if sound_seconds:
            track = container.add_stream("pcm_s16le", rate=8000, layout="mono")
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.int16), layout="mono")
            sound.sample_rate, sound.pts = 8000, 0
            container.mux(track.encode(sound))
        for number in range(length):
            stripes = np.repeat([255 * (number >> bit & 1) for bit in range(10)], 8).astype(np.uint8)
            frame = av.VideoFrame.from_ndarray(np.tile(stripes[:, None], (48, 1, 3)))
            if ticks is not None:
                frame.pts, frame.time_base = ticks[number], 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
