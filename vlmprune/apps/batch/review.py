"""One self-contained HTML page on which to review a run: each page's image beside its answer."""

import base64
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from vlmprune.apps.batch.pages import Page, content_digest, open_each
from vlmprune.apps.viz.differences import marked
from vlmprune.errors import InputError
from vlmprune.io.answers import FLAGS
from vlmprune.io.video import Video
from vlmprune.measure.audit import AuditTally
from vlmprune.measure.changes import numbers_differ
from vlmprune.measure.store import Record

MOST_IMAGES = 300  # about 50 MB; the answers after these are shown without theirs
IMAGE_SIDE, DPI = 1300, 120
# Nothing can run or be fetched, whatever an answer holds.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def review_page(lines: Sequence[Record], folder: Path, title: str) -> str:
    """The `path` of each line starts from `folder`."""
    labelled = sorted(((labels_of(line), line) for line in lines), key=lambda pair: _urgency(pair[0]))
    audits = AuditTally()
    for line in (x for x in lines if "audit" in x):
        audits.add(line["answer"], line["audit"]["answer"])
    counts = Counter(label for labels, _ in labelled for label in labels)
    summary = f"{sum(bool(labels) for labels, _ in labelled):,} of {len(lines):,} answers need a look"
    summary += f": {', '.join(f'{label} {count:,}' for label, count in counts.items())}." if counts else "."
    cards = (_card(line, labels, folder, i < MOST_IMAGES) for i, (labels, line) in enumerate(labelled))
    style = (files("vlmprune") / "assets/review.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style>"
        f"</head><body><header><h1>{escape(title)}</h1><p>{summary}</p>"
        f"{f'<p>{escape(str(audits))}</p>' if audits.audited else ''}"
        "<p><mark>Marked text</mark> is only in the answer. <del>Struck-out text</del> is only in the "
        "unpruned model's answer, or in the page's text layer.</p></header>\n<main>\n"
        + "\n".join(cards)
        + "\n</main></body></html>\n"
    )


def labels_of(line: Record) -> list[str]:
    if "answer" not in line:
        return ["error"]
    # A line of version 0.1.0 has no flags.
    labels = [x for x in FLAGS if x in line.get("flags", ["truncated"] * bool(line.get("truncated")))]
    if "audit" in line and not line["audit"]["same"]:
        has_number = numbers_differ(line["answer"], line["audit"]["answer"])
        labels.insert(0, "number changed" if has_number else "changed")
    return labels


def _urgency(labels: Sequence[str]) -> tuple[bool, bool]:
    return not labels, "number changed" not in labels


def _card(line: Record, labels: Sequence[str], folder: Path, has_image: bool) -> str:
    place = escape(f"{line['file']}, page {line['page']}")
    badges = "".join(f' <span class="label">{label}</span>' for label in labels)
    if "audit" in line and line["audit"]["same"]:
        badges += ' <span class="label fine">audited, the same</span>'
    image = (
        _image(line, folder, place) if has_image else f"<p>Only the first {MOST_IMAGES} images are shown.</p>"
    )
    return (
        f'<article><h2>{place}{badges}</h2><div class="sides"><div>{image}</div>'
        f"<div>{''.join(_details(line, labels))}</div></div></article>"
    )


def _details(line: Record, labels: Sequence[str]) -> Iterator[str]:
    if "answer" not in line:
        yield f"<p>{escape(str(line.get('error')))}</p>"
        return
    if prompt := line["settings"].get("prompt"):
        yield f'<p class="prompt">{escape(prompt)}</p>'
    yield from (f"<p>This answer {escape(FLAGS[x])}.</p>" for x in labels if x in FLAGS)
    passages, is_changed = line.get("unmatched", {}), "audit" in line and not line["audit"]["same"]
    if is_changed:
        text = marked(line["answer"], line["audit"]["answer"])
    else:
        added = "|".join(map(re.escape, filter(None, passages.get("added", ()))))
        parts = re.split(f"({added})", line["answer"]) if added else [line["answer"]]
        text = "".join(f"<mark>{escape(x)}</mark>" if i % 2 else escape(x) for i, x in enumerate(parts))
    yield f'<pre class="answer" dir="auto">\n{text}</pre>'
    for name, heading, tag in (("added", "Not in the text layer", "mark"), ("omitted", "Left out", "del")):
        if passages.get(name):
            items = "".join(f"<li><{tag}>{escape(x)}</{tag}></li>" for x in passages[name])
            yield f"<h3>{heading}</h3><ul>{items}</ul>"
    others = {
        "The unpruned model's answer": is_changed and line["audit"]["answer"],
        "Reasoning": line.get("reasoning"),
    }
    for heading, other in others.items():
        if other:
            yield f'<details><summary>{heading}</summary><pre dir="auto">\n{escape(other)}</pre></details>'


def _image(line: Record, folder: Path, place: str) -> str:
    file = str(folder / line["path"])
    try:
        if not Path(file).is_file() or content_digest(file) != line.get("sha256"):
            return "<p>The file has moved or changed, so it cannot be shown.</p>"
    except InputError as error:
        return f"<p>{escape(str(error).replace(file, line['file']))}</p>"
    [(visual, _)] = open_each([Page(file, line["page"])], 1, DPI)
    if isinstance(visual, str):
        return f"<p>{escape(visual.replace(file, line['file']))}</p>"
    image = visual.frames[0] if isinstance(visual, Video) else visual
    image.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
    image.save(encoded := io.BytesIO(), "WEBP", quality=70, method=0)
    source = f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<img alt="{place}" width="{image.width}" height="{image.height}" src="{source}">'
