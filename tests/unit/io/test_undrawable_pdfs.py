"""A page that pdfium cannot draw properly is refused with the cause, and ordinary pages are not."""

import pytest
from support.documents import pdf_stream, write_pdf

from vlmprune import VLMPruneWarning, open_pages
from vlmprune.apps.batch.pages import list_pages, open_each
from vlmprune.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::vlmprune.VLMPruneWarning")
FORM = "/Subtype /Form /BBox [0 0 288 144] /Resources << /Font << /F 3 0 R >> >>"
FIELD = "/Annots [<< /Subtype /Widget /FT /Tx /T (total) /F 4 /Rect [0 0 288 144] /AP << /N 4 0 R >> >>]"
ATTACHED = "/Names << /EmbeddedFiles << /Names [(a.txt) << /F (a.txt) /EF << /F 4 0 R >> >>] >> >>"
XFA = "/AcroForm << /Fields [] /XFA 4 0 R >>"
DYNAMIC = pdf_stream("<config><dynamicRender\n>required</dynamicRender\n></config>")


def text(string, state=""):
    return f"BT /F 24 Tf {state} 20 60 Td {string} Tj ET"


def composite(name, encoding, ordering):
    system = f"/CIDSystemInfo << /Registry (Adobe) /Ordering ({ordering}) /Supplement 2 >>"
    descriptor = f"/FontDescriptor << /FontName /{name} /Flags 6 >>"
    inner = f"/Type /Font /Subtype /CIDFontType2 /BaseFont /{name} {system} {descriptor}"
    return f"/Subtype /Type0 /BaseFont /{name} /Encoding /{encoding} /DescendantFonts [<< {inner} >>]"


# No machine has a font of this name, and pdfium's own fonts have no Thai. The letter A stands for a Thai one.
THAI = "/Subtype /Type1 /BaseFont /Nowhere /Encoding << /Differences [65 /uni0E01 /uni2603] >>"


def has_ink(path):
    (page,) = open_pages(path)
    return page.convert("L").getextrema()[0] < 100


@pytest.mark.parametrize(
    ("font", "string"),
    [
        (composite("STSong-Light", "UniGB-UCS2-H", "GB1"), "<53d17968>"),
        (composite("MSung-Light", "ETen-B5-V", "CNS1"), "<a4a4a4e5>"),
        (composite("HeiseiMin-W3", "90ms-RKSJ-H", "Japan1"), "<82a093fa>"),
        (composite("HYSMyeongJo-Medium", "UniKS-UCS2-H", "Korea1"), "<d55c>"),
    ],
    ids=["simplified", "traditional", "japanese", "one korean letter"],
)
def test_east_asian_text_is_drawn_if_a_font_is_installed_and_is_otherwise_refused(tmp_path, font, string):
    try:
        assert has_ink(write_pdf(tmp_path / "a.pdf", [text(string)], font))
    except InputError as error:
        assert "is not embedded" in str(error)


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (text("(A)"), {}),
        (text("(total A 12.50)"), {}),
        ("/X Do", {"extra": pdf_stream(text("(A)"), FORM)}),
        ("", {"extra": pdf_stream(text("(A)"), FORM), "page": FIELD, "root": "/AcroForm << /Fields [] >>"}),
        (text("<00240025>"), {"font": composite("Nowhere", "Identity-H", "Identity")}),
    ],
    ids=["alone", "among latin", "in an xobject", "in a form field", "glyph numbers"],
)
def test_letters_with_no_font_are_refused(tmp_path, content, settings):
    with pytest.raises(InputError, match=r"page 1 has text that cannot be drawn.*'Nowhere' is not embedded"):
        has_ink(write_pdf(tmp_path / "a.pdf", [content], **{"font": THAI, **settings}))


def test_a_missing_symbol_is_only_a_warning(tmp_path):
    with pytest.warns(VLMPruneWarning, match="symbols that are missing.*'Nowhere'"):
        assert has_ink(write_pdf(tmp_path / "a.pdf", [text("(B milk)")], THAI))


def test_the_other_pages_of_the_file_are_still_opened(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", [text("(one)"), text("(A)"), text("(one)")], THAI)
    pages = list_pages([str(path)], None)
    first, second, third, again = (visual for visual, _ in open_each([*pages, pages[0]], 1, None))
    assert "page 2 has text that cannot be drawn" in second
    assert first.tobytes() == third.tobytes() == again.tobytes()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"root": f"{XFA} /NeedsRendering true", "extra": pdf_stream("<xdp/>")}, "dynamic XFA form"),
        ({"root": XFA, "extra": DYNAMIC}, "dynamic XFA form"),
        ({"root": f"{ATTACHED} /Collection << >>", "extra": pdf_stream("12.50")}, "PDF portfolio"),
    ],
)
def test_a_placeholder_is_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(InputError, match=f"a.pdf is a {cause}"):
        has_ink(write_pdf(tmp_path / "a.pdf", [text("(Please wait)")], **settings))
    assert has_ink(write_pdf(tmp_path / "b.pdf", [text("(Total)")]))


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        *(
            (text("(abc d)"), {"font": f"/Subtype /Type1 /BaseFont /{name}"})
            for name in ("Times-BoldItalic", "Courier", "Symbol", "ZapfDingbats")
        ),
        (
            text(r"(caf\351\240\200\t\223\234\224\225\255)") + " " + text("( )"),
            {"font": "/Subtype /TrueType /BaseFont /Calibri /Encoding /WinAnsiEncoding"},
        ),
        ("0 0 9 9 re f " + text("(AAA)", "3 Tr"), {"font": THAI}),
        ("", {"extra": pdf_stream(text("(12.50)"), FORM), "page": FIELD}),
        (text("(Total)"), {"root": XFA, "extra": pdf_stream("<dynamicRender>forbidden</dynamicRender>")}),
        (text("(Total)"), {"root": ATTACHED, "extra": pdf_stream("12.50")}),
    ],
    ids=["times", "courier", "symbol", "dingbats", "latin", "ocr", "merged form", "static xfa", "attachment"],
)
def test_an_ordinary_page_is_drawn_without_a_warning(tmp_path, content, settings):
    assert has_ink(write_pdf(tmp_path / "a.pdf", [content], **settings))
