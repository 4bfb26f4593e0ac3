"""Small video files."""

import av
import numpy as np


def write_video(path, length, codec="libx264"):
    """Frame n shows n in binary, as ten stripes with the lowest bit on the left."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=25, width=80, height=48, pix_fmt="yuv420p")
        for number in range(length):
            stripes = np.repeat([255 * (number >> bit & 1) for bit in range(10)], 8).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.tile(stripes[:, None], (48, 1, 3)))))
        container.mux(stream.encode())
    return path
