"""The demo's results as HTML. All text that comes from a visitor or a model is escaped here."""

import base64
import io
import json
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from html import escape

from matplotlib.figure import Figure
from PIL import Image

from vlmprune.demo.jobs import Job
from vlmprune.demo.studio import Column, Measures
from vlmprune.viz.plots import cache_split_plot, cost_plot


def status(job: Job) -> str:
    if job.error:
        return problem(job.error)
    state = "over" if job.done.is_set() else "busy"
    return f'<p class="vp-status vp-{state}" role="status">{escape(job.status)}</p>'


def problem(message: str) -> str:
    return f'<p class="vp-problem" role="alert">{escape(message[:1].upper() + message[1:])}</p>'


def img_tag(image: Image.Image | Figure, description: str) -> str:
    content, kind = io.BytesIO(), "png" if isinstance(image, Figure) else "jpeg"
    if isinstance(image, Figure):
        image.savefig(content, format=kind)
    else:
        image.save(content, kind, quality=88)
    encoded = base64.b64encode(content.getvalue()).decode()
    return f'<img src="data:image/{kind};base64,{encoded}" alt="{escape(description)}">'


def charts(images: Sequence[str]) -> str:
    return f'<div class="vp-charts">{"".join(images)}</div>'


def marked(answer: str, unpruned: str) -> str:
    """With the words that the unpruned answer lacks marked."""
    words, before = (re.findall(r"\w+|\s+|[^\w\s]", text) for text in (answer, unpruned))
    visible = [i for i, word in enumerate(words) if not word.isspace()]
    matcher = SequenceMatcher(
        None, [x for x in before if not x.isspace()], [words[i] for i in visible], False
    )
    pieces = [escape(word) for word in words]
    for change, _, _, start, end in matcher.get_opcodes():
        if change != "equal" and start < end:
            pieces[visible[start]] = f"<mark>{pieces[visible[start]]}"
            pieces[visible[end - 1]] += "</mark>"
    return "".join(pieces)


def prune_line(column: Column) -> str:
    return f"prune(model, {', '.join(f'{name}={json.dumps(value)}' for name, value in column.plan.items())})"


class Sheet:
    """The columns of one comparison, the unpruned one first. A finished column is drawn once."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self._finished: dict[int, str] = {}

    def cards(self) -> str:
        cards = []
        for number, column in enumerate(self.columns):
            measures = column.measures
            cards.append(self._finished.get(number) or self._card(column, measures))
            if measures is not None:
                self._finished[number] = cards[-1]
        return f'<div class="vp-columns">{"".join(cards)}</div>'

    def _card(self, column: Column, measures: Measures | None) -> str:
        unpruned = self.columns[0]
        badge, image, figures = "", '<div class="vp-blank"></div>', ""
        if measures is not None and unpruned.measures is not None:
            image = img_tag(
                measures.image, "The image, with dropped tokens dimmed" if column.plan else "The image"
            )
            notes = "".join(f'<p class="vp-note">{escape(note)}</p>' for note in measures.notes)
            figures = _figures(measures, unpruned.measures if column.plan else None) + notes
            if column.plan:
                verdict = "same" if column.answer == unpruned.answer else "differs"
                badge = f'<span class="vp-badge vp-{verdict}">{verdict}</span>'
        answer = marked(column.answer, unpruned.answer) if column.plan else escape(column.answer)
        return (
            f'<section class="vp-card"><h3>{escape(column.title)}{badge}</h3>{image}'
            f'<p class="vp-answer">{answer}</p>'
            f"{figures}</section>"
        )

    def cost_chart(self) -> str:
        done = sorted(((x.share, x.measures) for x in self.columns if x.measures), key=lambda pair: pair[0])
        if len(done) < 2:
            return ""
        costs: dict[str, list[float]] = {
            "cache memory": [x.cache_bytes for _, x in done],
            "prefill": [x.timing.prefill for _, x in done],
            "first token, with encoder": [x.timing.first_token for _, x in done],
        }
        shares = {name: [value / values[-1] for value in values] for name, values in costs.items()}
        return charts([img_tag(cost_plot([share for share, _ in done], shares), "Cost against budget")])

    def split_charts(self) -> str:
        splits = [(x.title, x.measures.split) for x in self.columns if x.measures and x.measures.split]
        return charts(
            [img_tag(cache_split_plot(*pair), f"The cache of {pair[0]}, by layer") for pair in splits]
        )


def _figures(measures: Measures, unpruned: Measures | None) -> str:
    def costs(of: Measures) -> dict[str, float | None]:
        timing = of.timing
        return {
            "Image tokens": of.kept_tokens,
            "Cache": of.cache_bytes / 2**20,
            "Encoder": timing.encoder,
            "Prefill": timing.prefill,
            "Decode": timing.per_token,
        }

    rows = []
    for name, value in costs(measures).items():
        text = "-" if value is None else f"{value:.2f} s" if value >= 1 else f"{value * 1000:.0f} ms"
        if name == "Image tokens":
            text = f"{value:.0f} of {measures.image_tokens}"
        elif name == "Cache":
            text = f"{value:.1f} MiB" if (value or 0) >= 1 else f"{measures.cache_bytes / 2**10:.0f} KiB"
        elif name == "Decode" and value is not None:
            text += " a token"
        whole = value if unpruned is None else costs(unpruned)[name]
        width = min(1, value / whole) if value and whole else 0
        rows.append(f'<div style="--share: {width:.0%}"><dt>{name}</dt><dd>{text}</dd></div>')
    return f"<dl>{''.join(rows)}</dl>"
