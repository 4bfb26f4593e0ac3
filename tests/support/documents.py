"""Small PDFs and images of several pages."""

import re

from PIL import Image


def drawing(number, size=(90, 60)):
    """Unlike any other number's, also to a tiny model."""
    extent = (-2 + number % 7 / 4, -1, 1, 1 - number % 5 / 6)
    grey = Image.effect_mandelbrot(size, extent, 9 + number)
    return Image.merge("RGB", [grey.point(lambda x, i=i: (x + 83 * i * number) % 256) for i in range(3)])


def write_pages(path, images, **settings):
    """A PDF, TIFF, HEIC or GIF, by its name."""
    if str(path).endswith(".heic"):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    images[0].save(path, save_all=True, append_images=images[1:], **settings)
    return path


def lock(path):
    """Mark a PDF as encrypted under a password that is not the empty one."""
    keys = b"/O <%s> /U <%s>" % (b"ab" * 32, b"cd" * 32)
    encrypt = b"trailer\n<< /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 %s >> /ID [<01> <01>]" % keys
    path.write_bytes(re.sub(rb"trailer\s*<<", encrypt, path.read_bytes()))
    return path
