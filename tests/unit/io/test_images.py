"""Images open as a viewer shows them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from pillow_heif import register_heif_opener

from vlmprune import VLMPruneError, VLMPruneWarning, open_picture

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)


def halves(left=RED, right=BLUE, mode="RGB"):
    image = Image.new(mode, (64, 32), left)
    image.paste(right, (32, 0, 64, 32))
    return image


def shown(tmp_path, image, name, **settings):
    image.save(tmp_path / name, **settings)
    opened = open_picture(tmp_path / name)
    assert (opened.mode, opened.size) == ("RGB", (64, 32))
    return pytest.approx([*opened.getpixel((8, 16)), *opened.getpixel((56, 16))], abs=4)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff", "a.heic"])
def test_exif_rotation_is_applied_once(tmp_path, name):
    register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    assert shown(tmp_path, halves().rotate(90, expand=True), name, exif=exif.tobytes()) == [*RED, *BLUE]
    assert 0x0112 not in open_picture(tmp_path / name).getexif()


def test_cmyk_palette_and_animation(tmp_path):
    assert shown(tmp_path, halves().convert("CMYK"), "cmyk.jpg") == [*RED, *BLUE]
    assert shown(tmp_path, halves().quantize(), "palette.png") == [*RED, *BLUE]
    for name in ("a.gif", "a.png"):
        with pytest.warns(VLMPruneWarning, match="animated, and only its first frame"):
            assert shown(tmp_path, halves(), name, save_all=True, append_images=[halves(BLUE, RED)]) == [
                *RED,
                *BLUE,
            ]


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.png", "u2", 65535),
        ("a.tiff", "u2", 65535),
        ("a.tiff", "f4", 1),
        ("a.png", "u2", 4095),
        ("a.tiff", "u2", 1023),
        ("a.tiff", "f4", 255),
    ],
)
def test_deep_images_are_scaled_and_not_clipped(tmp_path, name, dtype, white):
    values = np.asarray(halves(51, 204, "L")) / 255 * white
    assert shown(tmp_path, Image.fromarray(values.astype(dtype)), name) == [51] * 3 + [204] * 3


@pytest.mark.parametrize(
    ("dtype", "left", "right", "outlier", "expected"),
    [
        ("f4", 0.2, 0.8, 1.02, (51, 204)),
        ("f4", 0.2, 0.8, np.inf, (51, 204)),
        ("f4", 0.2, 1.02, np.nan, (51, 255)),
        ("u2", 819, 3276, 65535, (51, 204)),
        ("f4", 0.6, 3, 3, (51, 255)),
        ("i4", -1000, 400, 0, (0, 255)),
    ],
)
def test_a_stray_pixel_or_an_odd_range_leaves_a_deep_image_visible(
    tmp_path, dtype, left, right, outlier, expected
):
    values = np.where(np.asarray(halves(0, 1, "L")), right, left).astype(dtype)
    values[0, 0] = outlier
    assert shown(tmp_path, Image.fromarray(values), "a.tiff") == [expected[0]] * 3 + [expected[1]] * 3


@pytest.mark.parametrize(("kind", "bands"), [(2, [0, 1, 2]), (6, [0, 1, 2, 3]), (4, [0, 3])])
def test_twelve_bit_colour_is_visible_and_warned_of(tmp_path, kind, bands):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    values = (np.asarray(halves().convert("RGBA")) * [16, 16, 16, 257]).astype(">u2")[..., bands]
    values[-1, -1] = 65535
    rows = b"".join(b"\0" + row.tobytes() for row in values)
    parts = [
        b"IHDR" + struct.pack(">IIBBBBB", 64, 32, 16, kind, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    with pytest.warns(VLMPruneWarning, match="only the low bits"):
        pixel = open_picture(tmp_path / "a.png").getpixel((0, 0))
    assert pixel == pytest.approx(RED if len(bands) > 2 else RED[:1] * 3, abs=16)


def test_what_is_transparent_is_white(tmp_path):
    assert shown(tmp_path, halves((*RED, 255), (0, 0, 0, 0), "RGBA"), "a.png") == [*RED, *WHITE]
    assert shown(tmp_path, halves((0, 128), (0, 0), "LA"), "b.png") == [127] * 3 + [*WHITE]
    palette = halves().quantize()
    assert shown(tmp_path, palette, "c.png", transparency=palette.getpixel((60, 0))) == [*RED, *WHITE]


def test_a_colour_profile_is_applied_or_warned_of(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    assert shown(tmp_path, halves(), "a.png", icc_profile=swapped) == [*BLUE, *RED]
    with pytest.warns(VLMPruneWarning, match="colour profile"):
        assert shown(tmp_path, halves(), "b.png", icc_profile=b"junk") == [*RED, *BLUE]


@pytest.mark.parametrize(
    ("size", "message"),
    [((12_500, 12_500), "too large"), ((20_000, 20_000), "too large"), ((5000, 2), "too thin")],
)
def test_limits(tmp_path, size, message):
    (tmp_path / "a.pbm").write_bytes(b"P4 %d %d " % size)  # a header alone: it is refused before decoding
    with pytest.raises(VLMPruneError, match=message):
        open_picture(tmp_path / "a.pbm")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.gif"])
@pytest.mark.parametrize("share", [0, 0.02, 0.6])
def test_a_truncated_file_is_refused(tmp_path, name, share, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # as importing lmms-eval leaves it
    path = tmp_path / name
    Image.effect_noise((200, 200), 60).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(VLMPruneError, match=f"{name}.*damaged"):
        open_picture(path)
