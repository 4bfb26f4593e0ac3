"""Question files: their encodings, their cells, workbooks, and the pages that rows name."""

import csv
import io
import json
import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vlmprune import VLMPruneError, VLMPruneWarning
from vlmprune.apps.evaluate.tasks.cells import split_cell
from vlmprune.apps.evaluate.tasks.number_formats import show_date, show_number
from vlmprune.apps.evaluate.tasks.records import FILE_SUFFIXES
from vlmprune.apps.evaluate.tasks.rows import read_rows
from vlmprune.io.text import decode_text

HEADER = ["image", "question", "answer"]
OLE = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("a.png")


def table(*rows, header=HEADER, encoding="utf-8"):
    with open("q.csv", "w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([header, *rows])
    return Path("q.csv")


def lines(**values):
    Path("q.jsonl").write_text(json.dumps({"image": "a.png", "question": "Why?", "answer": "x", **values}))
    return Path("q.jsonl")


def workbook(edit=None, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if edit:
        edit(book)
    book.save("q.xlsx")
    return Path("q.xlsx")


def zipped(parts):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return content.getvalue()


def rewritten(path, old, new):
    """With a piece of its XML replaced, for what openpyxl does not write."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    path.write_bytes(zipped({name: part.replace(old, new) for name, part in parts.items()}))
    return path


@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("cp1251", "Кто на фотографии?", "собака"),
        ("cp1250", "Co jest na zdjęciu?", "żółta łódź"),
        ("gbk", "图片里有什么动物?", "一只小猫"),
        ("shift_jis", "これは何ですか?", "猫"),
        ("cp1252", "Größe?", "5 €"),
        ("cp1252", "¿Qué es?", "niño"),
    ],
)
def test_another_encoding_is_guessed_with_a_warning_or_named_with_none(encoding, question, answer):
    path = table(["a.png", question, answer], encoding=encoding)
    with pytest.warns(VLMPruneWarning, match=r"q\.csv is not UTF-8, and was read as \w+.*--encoding"):
        (row,) = read_rows(path)
    assert (row.question, row.answers) == (question, [answer])
    assert read_rows(path, encoding=encoding) == [row]


@given(st.text("a,\n Ã©éß€Чя猫😀", min_size=1))
def test_unicode_is_never_guessed(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        decoded = decode_text(text.encode(encoding))
        assert (decoded.text, decoded.is_guess) == (text, False)


@pytest.mark.parametrize(
    ("saved", "named", "message"),
    [
        ("cp1251", "utf-8", "q.csv is not utf-8 text: line 2 has the byte 0xd7"),
        ("utf-16", "cp1251", "is not cp1251 text: if it is UTF-16"),
        ("utf-16-le", None, "if it is UTF-16, name its encoding"),
        *[("utf-8", name, f"unknown encoding '{name}'") for name in ("klingon", "hex", "")],
    ],
)
def test_a_wrong_encoding_is_refused(saved, named, message):
    with pytest.raises(VLMPruneError, match=message):
        read_rows(table(["a.png", "Что?", "x"], encoding=saved), encoding=named)


@pytest.mark.parametrize(("saved", "named"), [("utf-8-sig", "utf-8"), ("utf-16", "utf-16")])
def test_a_byte_order_mark_is_dropped_under_a_named_encoding(saved, named):
    assert read_rows(table(["a.png", "é", "x"], encoding=saved), encoding=named)[0].question == "é"


def test_a_named_encoding_is_obeyed_and_warns_if_it_has_no_use():
    assert read_rows(table(["a.png", "é", "x"]), encoding="cp1252")[0].question == "Ã©"
    with pytest.warns(VLMPruneWarning, match="cp1252 is not used"):
        assert read_rows(workbook(Q=[HEADER, ["a.png", "é", "x"]]), encoding="cp1252")[0].question == "é"


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        *[(x, ["4", "four"]) for x in ("['4' 'four']", "['4'\n 'four']", '[4, "four"]', "('4', 'four')")],
        ("array(['4', 'four'], dtype='<U4')", ["4", "four"]),
        ("[np.int64(4), np.str_('four')]", ["4", "four"]),
        *[
            (x, ["4", "5"])
            for x in ("[4, 5]", "[4 5]", "[4, nan, 5, None]", "[{'answer': 4}, {'answer': 5}]")
        ],
        ("[1.50, 010, -2e3]", ["1.50", "010", "-2e3"]),
        ("['a, b' \"it's\"]", ["a, b", "it's"]),
        ("New\xa0York", ["New York"]),
        ('["[4, 5]"]', ["[4, 5]"]),
        *[(x, [x]) for x in ("[blank]", "[0, 1)", "(4, 5)", "[1] and [2]", "a|b", "None", "TRUE")],
    ],
)
def test_the_answers_in_a_cell(cell, answers):
    assert read_rows(table(["a.png", "Why?", cell]))[0].answers == answers


@given(st.lists(st.text("ab4 ,'\"\\\n[]|é😀"), max_size=12))
def test_a_printed_list_reads_back(texts):
    for printed in (str(texts), json.dumps(texts), str(np.array(texts)), repr(np.array(texts, object))):
        assert split_cell("answers", printed) == texts


def test_a_list_that_numpy_shortened_is_refused():
    with pytest.raises(VLMPruneError, match=r"line 2: .*not a valid one"):
        read_rows(table(["a.png", "Why?", "['a' 'b' ... 'z']"]))


def test_nan_is_no_value():
    (row,) = read_rows(lines(answer=["x", np.nan], id=np.nan, metric=np.nan))
    assert (row.id, row.answers, row.metric) == ("1", ["x"], "exact")
    assert read_rows(lines(answer=np.nan), needs_answers=False)[0].answers == []
    with pytest.raises(VLMPruneError, match="line 1: there is no answer"):
        read_rows(lines(answer=np.nan))


def test_true_and_false_answer_a_yes_or_no_question():
    rows = [["a.png", "Is it?", x] for x in ("TRUE", "false", True, 0)]
    for path in (table(*rows), workbook(Q=[HEADER, *rows])):
        assert [row.answers for row in read_rows(path, "yes_no")] == [["yes"], ["no"]] * 2


@pytest.mark.parametrize("empty", ["", " ", None, [None]])
def test_a_question_with_no_image_has_to_say_so(empty):
    for path in (lines(image=empty), table([empty, "Why?", "x"])):
        with pytest.raises(VLMPruneError, match=r"line \d: the image is empty.*write \[\]"):
            read_rows(path)
    assert read_rows(lines(image=[]))[0].images == read_rows(table(["[]", "Why?", "x"]))[0].images == []


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (4.0, "General", "4"),
        (0.1 + 0.2, "General", "0.3"),
        (-1.5, "@", "-1.5"),
        (4006381333931, "General", "4006381333931"),
        (1.5, "0.00", "1.50"),
        (2.5, "0", "3"),
        (1.005, "0.00", "1.01"),
        (-0.001, "0.0", "0.0"),
        (0.5, "#.##", ".5"),
        (0.07, "0%", "7%"),
        (0.1234, "0.0%", "12.3%"),
        (42, "00000", "00042"),
        (5551234, "000\\-0000", "555-1234"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
        (3, "#,##0.00\\ [$€-407]", "3.00 €"),
        (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
        (2500000, '[>=1000000]0.0,,"M";0', "2.5M"),
        (12, 'General" kg"', "12 kg"),
        (99999, "0.00E+00", "1.00E+05"),
        (1.75, "# ?/?", "1 3/4"),
        (0.5, "# ?/8", "4/8"),
        (date(2024, 3, 5), "dd/mm/yyyy", "05/03/2024"),
        (date(2024, 3, 5), "[$-409]dddd\\,\\ mmm\\ d\\,\\ yy;@", "Tuesday, Mar 5, 24"),
        (datetime(2024, 3, 5, 14, 7), "m/d/yyyy h:mm AM/PM", "3/5/2024 2:07 PM"),
        (time(0, 3, 4, 500000), "mm:ss.0", "03:04.5"),
        (timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
    ],
)
def test_a_value_as_its_format_shows_it(value, code, shown):
    assert (show_number if isinstance(value, int | float) else show_date)(value, code) == shown


@given(st.integers(-(10**12), 10**12))
def test_cents_are_shown_as_python_formats_them(cents):
    assert show_number(cents / 100, "#,##0.00") == f"{cents / 100:,.2f}"


def test_a_workbook_as_people_keep_one():
    def edit(book):
        book["Old"].sheet_state = "hidden"
        book["Q"].merge_cells("B4:B5")
        book["Q"]["D4"].number_format, book["Q"]["D5"].number_format = "0%", "#,##0"

    rows = [
        [None, "a.png", "Share?", 0.25, "exact", "#N/A"],
        [None, None, "Total?", 1234, "relaxed", "=1/0"],
        [],
        *[[None, "a.png", 7, answer] for answer in (True, date(2024, 3, 5), "=2+2", "['a', 'b']")],
    ]
    path = workbook(
        edit,
        Notes=[["question", "What to ask"]],
        Old=[HEADER, ["a.png", "Old?", "x"]],
        Q=[["My questions"], [], [None, "Image", " Question", "Answers", "metric", "notes"], *rows],
    )
    found = read_rows(rewritten(path, b"<f>2+2</f><v></v>", b"<f>2+2</f><v>4</v>"))
    assert [(row.id, row.question, row.answers) for row in found] == [
        ("4", "Share?", ["25%"]),
        ("5", "Total?", ["1234"]),
        ("7", "7", ["TRUE"]),
        ("8", "7", ["2024-03-05"]),
        ("9", "7", ["4"]),
        ("10", "7", ["a", "b"]),
    ]
    assert all(row.images == [str(Path("a.png").resolve())] for row in found)


def test_excels_own_accounting_format():
    path = workbook(
        lambda book: setattr(book["Q"]["C2"], "number_format", "0%"), Q=[HEADER, ["a.png", "?", -5]]
    )
    assert read_rows(rewritten(path, b'numFmtId="9"', b'numFmtId="44"'))[0].answers == ["$(5.00)"]


def test_a_date_with_no_fixed_look_warns():
    def edit(book):
        book["Q"]["C2"].number_format = "mm-dd-yy"

    with pytest.warns(VLMPruneWarning, match="row 2: a date"):
        (row,) = read_rows(workbook(edit, Q=[HEADER, ["a.png", "When?", date(2024, 3, 5)]]))
    assert row.answers == ["2024-03-05"]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"Q": [HEADER, [], ["a.png", "Why?", "#DIV/0!"]]}, "sheet 'Q', row 3: cell C3 .* #DIV/0!"),
        ({"Q": [HEADER, ["a.png", "Why?", "=2+2"]]}, "row 2: the formula in C2 has no stored value"),
        ({"Q": [HEADER, [None, "Why?", "x"]]}, "row 2: the image is empty"),
        ({"Q": [HEADER]}, "holds no rows"),
        ({"Q": [["a.png", "Why?", "x"]]}, "no header row"),
        ({"A": [HEADER], "B": [HEADER]}, r"several sheets \('A', 'B'\)"),
        ({"Q": [HEADER + ["x"] * 300]}, "256 columns"),
    ],
)
def test_a_bad_workbook_is_named(sheets, message):
    with pytest.raises(VLMPruneError, match=f"q.xlsx.*{message}"):
        read_rows(workbook(**sheets))


@pytest.mark.parametrize(
    ("filler", "count", "message"),
    [(b" ", 50_000_000, "50,000,000 bytes once unpacked"), (b"<row></row>", 200_000, "200,000 rows")],
)
def test_a_small_workbook_that_unpacks_to_too_much_is_refused(filler, count, message):
    path = rewritten(workbook(Q=[HEADER]), b"</row>", b'</row><row r="999"></row>' + filler * count)
    with pytest.raises(VLMPruneError, match=message):
        read_rows(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.xlsx", OLE + "EncryptedPackage".encode("utf-16-le"), "locked"),
        ("q.xlsx", OLE + "Workbook".encode("utf-16-le"), "Excel 97"),
        ("q.xls", b"<html></html>", "Excel 97"),
        ("q.ods", zipped({"mimetype": "opendocument.spreadsheet", "content.xml": ""}), "OpenDocument"),
        ("q.numbers", zipped({"Index/Document.iwa": ""}), "Numbers"),
        ("q.xlsb", zipped({"xl/workbook.bin": ""}), "binary Excel"),
        ("q.csv", zipped({"q.csv": ""}), "zip archive"),
        ("q.xlsx", zipped({"xl/workbook.xml": ""})[:-30], "damaged"),
        ("q.xlsx", b"", "damaged"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_other_formats_are_named(name, content, message):
    Path(name).write_bytes(content)
    assert name.endswith(FILE_SUFFIXES)
    with pytest.raises(VLMPruneError, match=f"{name} is .*{message}"):
        read_rows(Path(name))


def test_an_xlsx_workbook_is_read_under_the_old_suffix():
    assert read_rows(workbook(Q=[HEADER, ["a.png", "Why?", "x"]]).rename("q.xls"))[0].answers == ["x"]


def pages(image, page):
    sheets = [Image.new("RGB", (8, 8))] * 3
    sheets[0].save("r.pdf" if "pdf" in image else "r.tiff", save_all=True, append_images=sheets[1:])
    (row,) = read_rows(
        table([image, "Why?", page], header=["images", "question", "Page"]), needs_answers=False
    )
    return [Path(x).name for x in row.images]


@pytest.mark.parametrize(
    ("image", "page", "expected"),
    [
        ("r.pdf", "", ["r.pdf"]),
        ("r.pdf#page=2-3", "", ["r.pdf#page=2-3"]),
        ("r.pdf#page=2", "2", ["r.pdf#page=2"]),
        ("r.tiff|a.png", "2.0", ["r.tiff#page=2", "a.png"]),
        ("r.tiff", "[1, 3]", ["r.tiff#page=1,3"]),
        ("a.png", "xiv", ["a.png"]),
    ],
)
def test_a_row_names_pages(image, page, expected):
    assert pages(image, page) == expected


@pytest.mark.parametrize(
    ("image", "page", "message"),
    [
        ("r.pdf#page=4", "", "3 page"),
        ("r.pdf#page=", "", "count from 1"),
        ("r.tiff", "0", "count from 1"),
        ("r.tiff#page=1", "2", "given twice"),
        ("a.png#page=2", "", "no page 2"),
    ],
)
def test_bad_pages_are_named_by_line(image, page, message):
    with pytest.raises(VLMPruneError, match=f"line 2: .*{message}"):
        pages(image, page)
