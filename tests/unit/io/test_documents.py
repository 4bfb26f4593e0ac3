"""PDFs, images of several pages, folders, and files that are none of these."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin
from support.documents import lock, write_pages

from vlmprune import VLMPruneError, VLMPruneWarning, open_pages, open_picture
from vlmprune.io.documents import page_ranges
from vlmprune.io.folders import list_files
from vlmprune.io.visuals import open_visuals

GREYS = [30, 90, 150, 210]


def greys(images):
    return pytest.approx([x.getpixel((x.width // 2, x.height // 2))[0] for x in images], abs=3)


def four_pages(path, **settings):
    return write_pages(path, [Image.new("RGB", (72, 144), (x, x, x)) for x in GREYS], **settings)


@pytest.mark.parametrize("name", ["a.pdf", "a.tiff", "a.heic"])
def test_every_page_or_a_range_of_them(tmp_path, name):
    path = four_pages(tmp_path / name)
    assert greys(open_pages(path)) == GREYS
    assert greys(open_pages(path, "3-, 1,3")) == [30, 150, 210]
    assert greys(open_visuals(f"{path}#page=2-3", 1)) == [90, 150]
    with pytest.warns(VLMPruneWarning, match="has 4 pages, and this is the first"):
        assert greys([open_picture(path)]) == [30]
    with pytest.raises(VLMPruneError, match=r"has 4 page.*none is in the range 5-"):
        next(open_pages(path, "5-"))


def test_a_pdf_is_drawn_at_the_resolution_asked_for_and_known_by_its_content(tmp_path):
    path = four_pages(tmp_path / "a.pdf").rename(tmp_path / "scan")  # one inch by two
    assert [next(open_pages(path, dpi=dpi)).size for dpi in (None, 72, 300)] == [
        (200, 400),
        (72, 144),
        (300, 600),
    ]
    with pytest.raises(VLMPruneError, match="dpi must be from 10 to 1200"):
        next(open_pages(path, dpi=5000))


def test_a_huge_page_is_drawn_smaller_unless_a_resolution_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("vlmprune.io.pdf.MOST_DEFAULT_PIXELS", 10_000)
    path = write_pages(tmp_path / "a.pdf", [Image.new("RGB", (100, 100))], resolution=1)  # 100 inches
    assert open_picture(path).size == pytest.approx((100, 100), abs=1)
    with pytest.raises(VLMPruneError, match="page 1 at 200 dpi is too large"):
        next(open_pages(path, dpi=200))


def test_threads_may_read_pdfs_at_once(tmp_path):
    path = four_pages(tmp_path / "a.pdf")
    with ThreadPoolExecutor(4) as pool:
        assert all(greys(pages) == GREYS for pages in pool.map(lambda _: list(open_pages(path)), range(16)))


def test_a_locked_or_damaged_pdf_is_named_as_such(tmp_path):
    with pytest.raises(VLMPruneError, match=r"a\.pdf is locked with a password"):
        open_picture(lock(four_pages(tmp_path / "a.pdf")))
    (tmp_path / "b.pdf").write_bytes(four_pages(tmp_path / "b.pdf").read_bytes()[:200])
    with pytest.raises(VLMPruneError, match=r"b\.pdf is a damaged PDF"):
        open_picture(tmp_path / "b.pdf")


@pytest.mark.parametrize("name", ["a.pdf", "a.tiff"])
@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("limits.MAX_PAGES", "limit is 3 pages"),
        ("limits.MAX_FILE_BYTES", "limit is 3 bytes"),
        ("limits.MAX_IMAGES", "limit for one request is 3"),
    ],
)
def test_limits(tmp_path, monkeypatch, name, limit, message):
    monkeypatch.setattr(f"vlmprune.io.{limit}", 3)
    with pytest.raises(VLMPruneError, match=message):
        open_visuals(str(four_pages(tmp_path / name)), 1)


def test_a_tiffs_thumbnail_is_no_page_and_a_fax_gets_square_pixels(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tiff", True) as file:
        for grey, kind in ((30, 2), (90, 1), (150, 2)):
            Image.new("L", (40, 20), grey).save(file, "TIFF", tiffinfo={254: kind}, dpi=(204, 102))
            file.newFrame()
    assert greys(open_pages(tmp_path / "a.tiff")) == [30, 150]
    assert next(open_pages(tmp_path / "a.tiff")).size == (40, 40)


def test_a_phones_jpeg_with_a_second_image_is_one_page_and_no_animation(tmp_path):
    path = four_pages(tmp_path / "a.mpo")
    assert (len(list(open_pages(path))), greys([open_picture(path)])) == (1, [30])


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.svg", b'<svg xmlns="http://www.w3.org/2000/svg"></svg>', "Vector Graphics"),
        ("a.png", b"<!DOCTYPE html><html>Not found</html>", "HTML"),
        ("a.psd", b"8BPS\0\1" + bytes(40), "Photoshop"),
        ("a.txt", b"some words", "Text"),
    ],
)
def test_a_sound_file_of_another_kind_is_not_called_damaged(tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(VLMPruneError, match=named) as raised:
        open_picture(tmp_path / name)
    assert "damaged" not in str(raised.value)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 5)), min_size=1, max_size=4))
def test_a_range_holds_exactly_its_pages(parts):
    text = ",".join(f"{first}-{first + more}" if more else str(first) for first, more in parts)
    assert {n for x in page_ranges(text) for n in x} == {a + i for a, more in parts for i in range(more + 1)}


@pytest.mark.parametrize("text", ["0", "3-2", "", "1,,2", "-3", "a", "1.5", "9" * 5000])
def test_a_bad_range_is_refused(text):
    with pytest.raises(VLMPruneError, match="pages count from 1"):
        page_ranges(text)


def test_a_folder_gives_its_images_in_reading_order_and_says_what_it_skips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("in/sub")
    for name in ("p10.png", "P2.JPG", "sub/a.pdf", "._p10.png", "notes.docx", "answers.jsonl", "Thumbs.db"):
        (tmp_path / "in" / name).touch()
    os.symlink(tmp_path / "in", "in/sub/loop")
    with pytest.warns(VLMPruneWarning, match=r"skipped 1 file.*notes\.docx"):
        assert list_files(["in", "./in/p10.png", "gone.png"]) == [
            "in/P2.JPG",
            "in/p10.png",
            "in/sub/a.pdf",
            "gone.png",
        ]
    os.mkdir("empty")
    with pytest.raises(VLMPruneError, match="holds no images"):
        list_files(["empty"])
