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


def pdf_stream(content, entries=""):
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def write_pdf(path, contents, font="/Subtype /Type1 /BaseFont /Helvetica", root="", page="", extra=""):
    """A page for each content stream. The font /F is object 3, and `extra` is object 4, also named /X."""
    first = 5
    kids = " ".join(f"{first + 2 * i} 0 R" for i in range(len(contents)))
    shared = "/MediaBox [0 0 288 144] /Resources << /Font << /F 3 0 R >> /XObject << /X 4 0 R >> >>"
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {root} >>",
        f"<< /Type /Pages /Count {len(contents)} /Kids [{kids}] >>",
        f"<< /Type /Font {font} >>",
        extra or "null",
    ]
    for content in contents:
        bodies.append(f"<< /Type /Page /Parent 2 0 R {shared} {page} /Contents {len(bodies) + 2} 0 R >>")
        bodies.append(pdf_stream(content))
    body, table = "%PDF-1.7\n", f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for i, own in enumerate(bodies):
        table += f"{len(body):010d} 00000 n \n"
        body += f"{i + 1} 0 obj {own} endobj\n"
    trailer = f"trailer << /Root 1 0 R /Size {len(bodies) + 1} >>\nstartxref\n{len(body)}\n%%EOF"
    path.write_bytes((body + table + trailer).encode("latin-1"))
    return path
