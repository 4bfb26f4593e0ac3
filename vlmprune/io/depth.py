"""Images of more than 8 bits a channel. Pillow's own conversion clips them at 255, which turns them white."""

from PIL import Image

from vlmprune.errors import warn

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


def brightened(image: Image.Image, name: str) -> Image.Image:
    """For 16 bits in colour or with alpha. Pillow keeps the high byte, which is below 16 in 12-bit data."""
    import numpy as np

    values = np.array(image)
    peak = np.quantile(values[..., :3], 1 - OUTLIERS, method="higher")
    if peak >= 16:
        return image
    message = f"{name} uses only the low bits of 16-bit colour, and few shades can be read: save it in 8 bits"
    warn(message)
    dim = values if values.max() < 16 else values[..., :3]  # alpha may be on either scale
    dim[:] = np.minimum(dim.astype(np.uint16) * (17 if peak > 3 else 85), 255)
    return Image.fromarray(values)
