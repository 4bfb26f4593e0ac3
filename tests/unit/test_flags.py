"""The flags that need no second run, and the audit's counts."""

import codecs
import textwrap

import numpy as np
import pytest
from PIL import Image, ImageDraw

from vlmprune.measure.audit import is_audited
from vlmprune.measure.blank import is_blank
from vlmprune.measure.changes import numbers_differ, rate_interval
from vlmprune.measure.unmatched import unmatched_passages

PARAGRAPHS = [
    "The harbour was surveyed twice in the spring, from a small boat that was moored off the north pier.",
    "Each sounding was checked against the gauge by the lock, and those that disagreed were taken again.",
    "Floats drifted east on every ebb and came back by nightfall, whatever the wind was doing at the time.",
    "The old charts understate the depth of the channel by about half a metre along most of its length.",
]
LAYER = "\r\n".join(
    ["Harbour survey, second edition of the report", *textwrap.wrap(" ".join(PARAGRAPHS), 60), "7"]
)
INVENTED = "Visitors may hire bicycles near the station throughout July and August."
PROMPT = "Convert this page to docling."


def doctags(paragraphs):
    return "<doctag>" + "".join(f"<text><loc_1><loc_22><loc_333><loc_44>{x}</text>\n" for x in paragraphs)


def found(answer, layer=LAYER, prompt=PROMPT):
    return unmatched_passages(answer, layer, prompt, PROMPT)


def test_markup_order_spacing_and_a_misread_letter_are_no_mismatch():
    assert not found(doctags(PARAGRAPHS))
    assert not found(doctags(PARAGRAPHS[::-1]))
    assert not found("\n\n".join(PARAGRAPHS).replace("gauge", "**G a u g e**").replace("Floats", "Fioats"))
    assert not found(
        doctags(PARAGRAPHS)
        + r"<formula>\frac{\alpha \beta}{\gamma \delta} \leq \epsilon \zeta \omega</formula>"
    )
    rows = [[f"pier {n}", f"{n * 37}.{n}5", f"{n * 91}"] for n in range(1, 12)]
    by_column = "\n".join(" ".join(column) for column in zip(*rows, strict=True))
    assert not found("\n".join("| " + " | ".join(row) + " |" for row in rows), by_column)


def test_invented_and_omitted_passages_are_named():
    assert found(doctags([*PARAGRAPHS[:2], INVENTED, *PARAGRAPHS[2:]])) == {
        "added": [INVENTED[:-1]],
        "omitted": [],
    }
    passages = found(doctags([PARAGRAPHS[0], *PARAGRAPHS[2:]]))
    assert [" ".join(x.split()) for x in passages["omitted"]] == [PARAGRAPHS[1][:-1]] and not passages[
        "added"
    ]
    assert found("")["omitted"]
    chinese = "春季我们从北码头的小船上测量了港口两次\n每次测深都与船闸旁的水尺核对过"
    assert found(chinese[:19], chinese)["omitted"] == [chinese[20:]]


@pytest.mark.parametrize(
    ("prompt", "answer", "is_flagged"),
    [
        ("Transcribe this page.", INVENTED, True),
        ("Convert the document to Markdown", INVENTED, True),
        ("Schreibe die Seite ab.", " ".join([*PARAGRAPHS, INVENTED]), True),
        ("Describe this image in one sentence.", INVENTED, False),
        ("Read the page and summarise it.", INVENTED, False),
        ("What does the page say of floats?", " ".join([*PARAGRAPHS, INVENTED]), False),
        ("Extract the invoice number from this document.", "4471", False),
        ("Read the page and list the authors.", "4471", False),
        ("Read the document. Who is the sender? Be brief.", "4471", False),
        ("Extract all the text. Give only the text.", "4471", True),
    ],
    ids=range(10),
)
def test_only_a_transcription_is_compared(prompt, answer, is_flagged):
    assert bool(found(answer, prompt=prompt)) == is_flagged


@pytest.mark.parametrize(
    "layer",
    [
        "7",
        LAYER.translate({x: x + 0xE000 for x in range(97, 123)}),
        LAYER.translate({x: x - 29 for x in range(62, 123)}).replace("H", "#"),
        codecs.encode(LAYER, "rot13").translate(str.maketrans("aeiouy", "bcdfgh")),
        "(cid:12)(cid:40)" * 50,
    ],
    ids=range(5),
)
def test_a_garbled_text_layer_flags_nothing(layer):
    assert not found(doctags(PARAGRAPHS), layer)


def scan(text="", ink=0, size=28):
    """Grey, unevenly lit and noisy, with dust, and a shadow along one edge."""
    chance = np.random.default_rng(0)
    paper = np.linspace(215, 240, 1700) + chance.normal(0, 6, (2200, 1700))
    for y, x in chance.integers(50, 1600, (30, 2)):
        paper[y : y + 3, x : x + 3] = 60
    paper[:, :15] = 40
    page = Image.fromarray(paper.clip(0, 255).astype(np.uint8))
    ImageDraw.Draw(page).text((800, 1900), text, ink, font_size=size)
    return page


def test_a_blank_page_is_told_from_one_with_a_single_mark():
    assert all(map(is_blank, [scan(), *(Image.new("RGB", (90, 60), x) for x in ("white", "black", "ivory"))]))
    assert is_blank(Image.new("L", (1, 1)))
    assert not any(map(is_blank, [scan("7"), scan("Total 12.50", ink=170, size=40)]))


@pytest.mark.parametrize(
    ("a", "b", "differ"),
    [
        ("It is 0.923.", "It is 0.925.", True),
        ("½ cup", "¾ cup", True),
        ("Balance -40", "Balance 40", True),
        ("1,250", "1.250", True),
        ("<loc_12>exerts 5", "<loc_13>experts 5.", False),
    ],
)
def test_a_changed_number(a, b, differ):
    assert numbers_differ(a, b) == differ


def test_the_audited_share_is_as_asked_and_a_larger_one_holds_a_smaller():
    small, large, every = (
        {n for n in range(4000) if is_audited(share, "file", n)} for share in (0.05, 0.3, 1)
    )
    assert 160 < len(small) < 240 and small < large and len(every) == 4000
    assert not any(is_audited(0, n) for n in range(100))


@pytest.mark.parametrize(("rate", "total"), [(0.02, 30), (0.3, 8), (0.5, 100), (0.97, 60)])
def test_the_interval_of_a_rate_has_its_coverage(rate, total):
    counts = np.random.default_rng(0).binomial(total, rate, 4000).tolist()
    intervals = {count: rate_interval(count, total) for count in set(counts)}
    assert np.mean([intervals[x][0] <= rate <= intervals[x][1] for x in counts]) >= 0.95
    assert rate_interval(0, 59)[1] == pytest.approx(1 - 0.025 ** (1 / 59))
