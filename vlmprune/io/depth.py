"""Images of more than 8 bits a channel. Pillow's own conversion clips them at 255, which turns them white."""

from PIL import Image

# Sensors and scanners store 8, 10 or 12 bits in 16, and floats run to 1 or to any of these.
INTEGER_WHITES = (255.0, 1023.0, 4095.0, 65535.0)
OUTLIERS = 0.001  # the share of pixels at each end that may be clipped
OVERSHOOT = 1.1  # resampling leaves floats a little above white
DIMMEST = 1 / 16  # an image whose peak is a smaller share of white is stretched to that peak


def to_8_bits(image: Image.Image) -> Image.Image:
    """For a grey image of integers or floats. Which value is white is judged from the pixels."""
    import numpy as np

    values = np.array(image, dtype=np.float32)
    finite = values[np.isfinite(values)]
    if not finite.any():
        return Image.new("L", image.size)
    low, peak = map(float, np.quantile(finite, [OUTLIERS, 1 - OUTLIERS]))
    if peak <= max(low, 0):  # a few marks on a plain ground are the content, and not outliers
        low, peak = float(finite.min()), float(finite.max())
    whites = [x * OVERSHOOT for x in (1.0, *INTEGER_WHITES)] if image.mode == "F" else INTEGER_WHITES
    black, white = 0.0, next((x for x in whites if peak <= x), peak)
    if image.mode == "F" and white != peak:
        white /= OVERSHOOT
    if low < -DIMMEST * peak and low < peak:  # signed data, such as a CT slice
        black, white = low, peak
    elif 0 < peak < DIMMEST * white:
        white = peak
    scaled = (np.nan_to_num(values, nan=black).clip(black, white) - black) * (255 / (white - black))
    return Image.fromarray(scaled.round().astype(np.uint8))


def brightened(image: Image.Image) -> Image.Image:
    """For 16-bit colour, of which Pillow keeps the high byte: that leaves 12-bit data below 16."""
    peak = max(band.getextrema()[1] for band in image.split())
    return image.point(lambda value: min(255, value * 17)) if isinstance(peak, int) and peak < 16 else image
