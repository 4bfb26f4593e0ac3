"""The limits on one request: what is too much is refused undecoded, and what fits is never refused."""

import argparse
import base64
import os
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pypdfium2 as pdfium
import pytest
from PIL import Image, ImageFile
from support.documents import drawing, write_pages, write_pdf
from support.processors import tiny_processor
from support.tiny import save_checkpoint
from support.videos import write_video
from support.zoo import VARIANTS

from vlmprune.apps.cli import main
from vlmprune.apps.cli.request import visuals_from
from vlmprune.apps.demo.uploads import Page, Uploads
from vlmprune.apps.evaluate.requests import user_turn
from vlmprune.apps.evaluate.tasks.rows import read_rows
from vlmprune.errors import InputError, collecting_warnings
from vlmprune.io import images, limits, video
from vlmprune.io.chat import Turn, chat_inputs, takes_video
from vlmprune.io.video import Video
from vlmprune.io.visuals import VisualFile, extent_of, open_request, within_limits
from vlmprune.serving.local.media import Attachment, Media

pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
A4, HUGE_PAGE = (595, 842), (14_400, 14_400)


def config(context=10**6):
    return SimpleNamespace(text_config=SimpleNamespace(max_position_embeddings=context))


def png(path, width, height):
    """A valid black image of any size, made without the memory that its pixels would take."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes((1 + (width + 7) // 8) * height))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND"))
    return path


def pdf(path, pages, size):
    file = pdfium.PdfDocument.new()
    for _ in range(pages):
        file.new_page(*size)
    file.save(path)
    return path


def tiff(path, pages, size):
    return write_pages(path, [Image.new("1", size)] * pages, compression="group4")


def clip(path, width, height, frames=1):
    with av.open(path, "w") as container:
        stream = container.add_stream("mjpeg", rate=1, width=width, height=height, pix_fmt="yuvj420p")
        black = av.VideoFrame.from_ndarray(np.zeros((height * 3 // 2, width), np.uint8), "yuvj420p")
        for number in range(frames):
            black.pts, black.time_base = number, Fraction(1)
            container.mux(stream.encode(black))
        container.mux(stream.encode())
    return path


def sent(*paths):
    return [
        Attachment(
            f"data:;base64,{base64.b64encode(x.read_bytes()).decode()}", f"part {i}", video.is_video(x)
        )
        for i, x in enumerate(paths)
    ]


def served(paths, variant="llava", context=10**6, most_bytes=10**8):
    return Media(most_bytes, 8).receive(sent(*paths), tiny_processor(variant), config(context)).decode()


def arguments(paths):
    return argparse.Namespace(images=[str(x) for x in paths], frames=None, dpi=None, pages=None)


@pytest.fixture
def forbid_decoding(monkeypatch):
    """Call it once the test's files are written."""

    def forbid():
        for owner, name in (
            (ImageFile.ImageFile, "load_prepare"),
            (pdfium.PdfPage, "render"),
            (video, "_decode"),
        ):
            monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("pixels were decoded"))
        monkeypatch.setattr(images.ImagePages, "page", lambda *_: pytest.fail("pixels were decoded"))

    return forbid


TOO_MUCH = {
    "large images": (lambda x: [png(x / "a.png", 9000, 9000)] * 40, "is 320,000,000"),
    "many images": (lambda x: [png(x / "a.png", 8, 8)] * 65, "is 64"),
    "ordinary pages": (lambda x: [pdf(x / "a.pdf", 64, A4)], "is 200,000,000"),
    "huge pages": (lambda x: [pdf(x / "a.pdf", 40, HUGE_PAGE)], "is 200,000,000"),
    "pages of several files": (lambda x: [pdf(x / "a.pdf", 30, (72, 72))] * 3, "is 64"),
    "large TIFF pages": (lambda x: [tiff(x / "a.tiff", 6, (6000, 6000))], "is 200,000,000"),
    "many TIFF pages": (lambda x: [tiff(x / "a.tiff", 100, (8, 8))], "is 64"),
    "a mixture": (
        lambda x: [png(x / "a.png", 9000, 9000)] * 3 + [pdf(x / "a.pdf", 30, A4)],
        "is 320,000,000",
    ),
    "many videos": (lambda x: [clip(x / "a.mkv", 1920, 1088, 8)] * 20, "is 320,000,000"),
    "huge frames": (lambda x: [clip(x / "a.mkv", 8000, 8000)], "35,651,584 pixels"),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_too_much_is_refused_undecoded_by_the_server_and_the_commands(tmp_path, forbid_decoding, case):
    write, message = TOO_MUCH[case]
    paths = write(tmp_path)
    forbid_decoding()
    with pytest.raises(InputError, match=message):
        visuals_from(arguments(paths))
    with pytest.raises(InputError, match=message) as refusal:
        served(paths)
    assert not any(x in str(refusal.value) for x in ("#page", "--", "upload", os.sep))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: [png(x / "a.png", 8192, 6144)] * 6,
        lambda x: [png(x / "a.png", 15_000, 10_000)],
        lambda x: [pdf(x / "a.pdf", 51, A4)],
        lambda x: [f"{pdf(x / 'a.pdf', 500, A4)}#page=400-411"],
        lambda x: [f"{tiff(x / 'a.tiff', 100, (8, 8))}#page=90-"],
        lambda x: [clip(x / "a.mkv", 7680, 4320)],
    ],
)
def test_generous_requests_are_within_the_limits(tmp_path, write):
    paths = write(tmp_path)
    assert len(within_limits(VisualFile(str(x), 8) for x in paths)) == len(paths)


def test_headers_give_the_sizes_that_decoding_does(tmp_path):
    def pages():
        return [drawing(1), drawing(2, (50, 70))]

    paths = [write_pages(tmp_path / name, pages()) for name in ("a.pdf", "a.tiff", "a.heic")]
    for kind in ("png", "bmp"):
        paths.append(tmp_path / f"{kind}.ico")
        drawing(1, (64, 64)).save(paths[-1], bitmap_format=kind)
    paths += [
        write_pages(tmp_path / "fax.tiff", pages(), dpi=(204, 98)),
        clip(tmp_path / "a.mkv", 4096, 64, 3),
    ]
    for path in paths:
        file = VisualFile(str(path), 8)
        assert [x[:3] for x in file.extents] == [extent_of(x)[:3] for x in file.decode()], path


def test_an_icon_cannot_hide_a_large_image(tmp_path, forbid_decoding):
    inner = png(tmp_path / "a.png", 9000, 9000).read_bytes()
    (tmp_path / "a.ico").write_bytes(
        struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(inner), 22) + inner
    )
    forbid_decoding()
    with pytest.raises(InputError, match="too large for an icon"):
        served([tmp_path / "a.ico"])


def test_the_server_limits_the_bytes_of_all_files_together(tmp_path):
    path = png(tmp_path / "a.png", 8, 8)
    assert len(served([path] * 3, most_bytes=3 * path.stat().st_size)) == 3
    with pytest.raises(InputError, match=r"with part 3, .* larger than the limit"):
        served([path] * 4, most_bytes=3 * path.stat().st_size)


def test_the_server_gives_each_attachment_its_pages_and_text_and_hides_its_paths(tmp_path):
    contents = [f"BT /F 12 Tf 20 70 Td ({word}) Tj ET" for word in ("first", "second")]
    paths = [write_pdf(tmp_path / "a.pdf", contents), write_video(tmp_path / "a.mp4", 20)]
    with collecting_warnings() as warned:
        document, film, picture = served([*paths, write_pages(tmp_path / "a.gif", [drawing(1), drawing(2)])])
    assert (len(document.visuals), document.text) == (2, "first\nsecond")
    assert (len(film.visuals[0].frames), film.text, picture.text) == (8, "", "")
    assert warned == ["part 2 is animated, and only its first frame is used"]


def test_images_that_overflow_the_context_are_refused_undecoded(tmp_path, forbid_decoding, capsys):
    save_checkpoint(tmp_path / "model", "idefics3")
    paths = [png(tmp_path / "a.png", 8, 8)] * 30  # each is scaled up to ten tiles
    forbid_decoding()
    with pytest.raises(InputError, match="at least 4,800 tokens"):
        served(paths, "idefics3", 2048)
    assert main(["run", "--model", str(tmp_path / "model"), *map(str, paths)]) == 2
    assert "at least 4,800 tokens" in capsys.readouterr().err


def test_the_demo_and_files_of_questions_have_the_same_limits(tmp_path, forbid_decoding):
    path, uploads = str(png(tmp_path / "a.png", 9000, 9000)), Uploads(tmp_path)
    (tmp_path / "a.jsonl").write_text(f'{{"question": "w1", "images": {["a.png"] * 5}}}'.replace("'", '"'))
    checkpoint = SimpleNamespace(processor=tiny_processor(), config=config(20))
    forbid_decoding()
    for attempt in (
        lambda: uploads.read([{"name": "a.png", "path": path}] * 2, [Page(path, 1, "a.png")] * 2),
        lambda: uploads.open([Page(path, 1, "a.png")] * 4, checkpoint),
        lambda: read_rows(tmp_path / "a.jsonl", None, None, needs_answers=False),
        lambda: open_request([path] * 4, 8),
    ):
        with pytest.raises(InputError, match="is 320,000,000"):
            attempt()
    with pytest.raises(InputError, match="at least 32 tokens"):
        uploads.open([Page(path, 1, "a.png")] * 2, checkpoint)


def test_a_benchmarks_item_is_exempt_from_the_totals(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_PIXELS", 10)
    paths = [str(png(tmp_path / "a.png", 8, 8))] * 70 + [str(write_video(tmp_path / "a.mp4", 9))]
    assert len(user_turn("w1", paths, 8).parts) == 72


def test_a_slow_decode_delays_no_other_even_where_pillow_accepts_truncated_files(tmp_path, monkeypatch):
    slow, quick = str(png(tmp_path / "slow.png", 9, 9)), str(png(tmp_path / "quick.png", 8, 8))
    began, may_end, as_shown = threading.Event(), threading.Event(), images._as_shown

    def waiting(image, name):
        if name == slow:
            began.set()
            assert may_end.wait(30)
        assert not ImageFile.LOAD_TRUNCATED_IMAGES
        return as_shown(image, name)

    monkeypatch.setattr(images, "_as_shown", waiting)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(open_request, [slow], 1)
        assert began.wait(30) and open_request([quick], 1)[0].size == (8, 8)
        may_end.set()
        assert first.result()[0].size == (9, 9)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


SETTINGS = [
    ("idefics3", {"do_image_splitting": False}),
    ("idefics3", {"do_resize": False}),
    ("smolvlm", {"size": {"longest_edge": 50}}),
    ("granite-docling", {"crop_to_patches": False}),
    ("internvl", {"crop_to_patches": False}),
    ("llava", {"do_pad": True}),
]


@pytest.mark.parametrize(("variant", "settings"), [*((x, {}) for x in VARIANTS), *SETTINGS])
def test_the_count_from_sizes_is_a_close_lower_bound(variant, settings):
    processor = tiny_processor(variant, **settings)
    pictures = [Image.new("RGB", x) for x in ((9, 17), (32, 32), (33, 31), (20, 100), (97, 65), (640, 48))]
    films = [
        Video((x,) * n, tuple(range(n)), n, 1.0) for x, n in zip(pictures[1:], (1, 2, 7, 8), strict=False)
    ]
    requests = [*([x] for x in pictures + films), pictures[1:], films, [pictures[4], films[2]]]
    for visuals in requests:
        tokens = chat_inputs(processor, config(), [(Turn("user", (*visuals, "w1")),)])["input_ids"].shape[1]
        least = limits.least_visual_tokens(processor, [extent_of(x) for x in visuals])
        assert least <= tokens - 3, visuals  # the template writes three words
        if visuals == pictures[1:] and not settings:
            assert least > 0.7 * tokens
        if visuals == [films[3]] and takes_video(processor):
            assert least > 0


def counting_tokenised(monkeypatch, processor):
    lengths, kind = [], type(processor.tokenizer)
    encode = kind._encode_plus

    def counted(self, text, *rest, **settings):
        lengths.append(len(text if isinstance(text, str) else "".join(text)))
        return encode(self, text, *rest, **settings)

    monkeypatch.setattr(kind, "_encode_plus", counted)
    return lengths


@pytest.mark.parametrize(
    ("chat", "options", "message", "most_tokenised"),
    [
        (lambda: [Turn("user", ("w1 " * 10**7,))], None, "30,000,000 characters", 0),
        (lambda: [Turn("user", ("w1 " * 100,) * 10)] * 500, None, "1,500,000 characters", 0),
        (lambda: [Turn("user", ("",))] * 10**5, None, "100,000 parts", 0),
        (lambda: [Turn("user", ("w1",))], {"style": ["w1 " * 10**6]}, "characters", 0),
        (lambda: [Turn("user", ("w1 " * 150_000,))], None, "at least .* tokens", limits.PIECE_CHARACTERS),
        (lambda: [Turn("user", ("w1 " * 20,))] * 5000, None, "at least .* tokens", limits.PIECE_CHARACTERS),
    ],
)
def test_too_long_a_text_is_refused_before_it_is_tokenised(
    monkeypatch, chat, options, message, most_tokenised
):
    processor = tiny_processor()
    lengths = counting_tokenised(monkeypatch, processor)
    with pytest.raises(InputError, match=message):
        chat_inputs(processor, config(2048), [tuple(chat())], template_options=options)
    assert sum(lengths) == most_tokenised


@pytest.mark.parametrize("word", ["w12 ", "w1" + " " * 40])
def test_a_text_that_fills_the_context_exactly_is_accepted(word):
    chats = [(Turn("user", (drawing(1), word * 11_000)),)]
    assert chat_inputs(tiny_processor(), config(11_018), chats)["input_ids"].shape[1] == 11_018
    with pytest.raises(InputError, match="11,018 tokens"):
        chat_inputs(tiny_processor(), config(11_017), chats)


def with_template(template, **options):
    processor = tiny_processor()
    processor.chat_template = template
    inputs = chat_inputs(processor, config(), [(Turn("user", ("w1",)),)], template_options=options)
    return processor.tokenizer.decode(inputs["input_ids"][0])


def test_template_options_reach_the_template_and_override_our_default():
    template = "{{ 'no' if enable_thinking is false else 'yes' }} {{ style }}"
    assert with_template(template) == "no"
    assert with_template(template, enable_thinking=True, style="w2", unused=3) == "yes w2"
    with pytest.raises(InputError, match="remove <image>"):
        with_template(template, style="<image>")


@pytest.mark.parametrize(
    "name",
    [
        "chat_template",
        "tokenize",
        "messages",
        "tools",
        "conversation",
        "processor_kwargs",
        "bos_token",
        "self",
    ],
)
def test_template_options_cannot_be_transformers_own_arguments(name):
    with pytest.raises(InputError, match=f"{name} cannot be set"):
        with_template("w1", **{name: True})


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 'a' + messages }}", "concatenate"),
    ],
)
def test_a_templates_refusal_or_failure_names_its_cause(template, cause):
    with pytest.raises(InputError, match=f"chat template refuses this input: .*{cause}"):
        with_template(template)
