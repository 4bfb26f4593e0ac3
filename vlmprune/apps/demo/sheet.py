"""One comparison as HTML: a card for each column, charts, and the code to copy."""

import json
from collections.abc import Sequence
from html import escape

from vlmprune.apps.demo import markup
from vlmprune.apps.demo.studio import Column, Measures
from vlmprune.apps.viz.differences import marked
from vlmprune.apps.viz.plots import cache_split_plot, cost_plot

LEGEND = (
    '<p class="vp-note">Against the unpruned answer, words are <mark>added</mark> or <del>omitted</del>. '
    "Each time is from one run. Columns that encode the image alike are charged the same pass, and a method "
    "that reads the encoder is also charged for what it records.</p>"
)
SPLIT_LEGEND = (
    "In the charts below, each bar counts the entries that a layer's cache holds when the answer ends, "
    "averaged over its heads. Recent entries are the newest tokens, of text or image, back to the first "
    "one that was evicted."
)


class Sheet:
    """The unpruned column comes first. A finished column is drawn once."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self._finished: dict[int, str] = {}

    def cards(self, ending: str = "") -> str:
        """Once the run is over, `ending` says what became of a column that it left unfinished."""
        cards = []
        for number, column in enumerate(self.columns):
            if number not in self._finished and column.measures is not None:
                self._finished[number] = self._finished_card(column, column.measures)
            cards.append(self._finished.get(number) or _unfinished_card(column, ending))
        return f'<div class="vp-columns">{"".join(cards)}</div>{self._legend() if self._finished else ""}'

    def _legend(self) -> str:
        titles: dict[str, list[str]] = {}
        for column in self.columns:
            if column.measures and column.measures.legend:
                titles.setdefault(column.measures.legend, []).append(column.title)
        return "".join(markup.note(f"Under {', '.join(x)}: {text}.") for text, x in titles.items()) + LEGEND

    def _finished_card(self, column: Column, measures: Measures) -> str:
        unpruned, answer, badge = self.columns[0], escape(column.answer), ""
        stock = unpruned.measures if column.plan else None
        if stock is not None:
            answer = marked(column.answer, unpruned.answer, measures.is_cut, stock.is_cut)
            if column.answer != unpruned.answer or measures.is_cut != stock.is_cut:
                badge = _badge("differs", "differs")
            else:
                badge = _badge("open", "same so far") if measures.is_cut else _badge("same", "same")
        if measures.is_cut:
            tokens = measures.timing.decode_steps + 1
            why = "as it kept repeating itself" if measures.is_loop else "the longest answer in Settings"
            end = f'<p class="vp-cut">Cut at {tokens} tokens, {why}.</p>'
        else:
            end = "" if column.answer else markup.note("The answer is empty.")
        image = markup.img_tag(
            measures.image, f"The image, in which {measures.legend}" if measures.legend else "The image"
        )
        if not measures.kept_tokens:
            image += "<span>No image tokens are left: see below</span>"
        notes = "".join(map(markup.note, measures.notes))
        return _card(
            column,
            badge,
            f'<div class="vp-image">{image}</div><div class="vp-text"><p class="vp-answer">{answer}</p>{end}'
            f'</div>{_figures(measures, stock)}<div class="vp-notes">{notes}</div>',
        )

    def code(self) -> str:
        return markup.code_block([prune_line(column) for column in self.columns if column.plan])

    def cost_chart(self) -> str:
        done = [(x.size, x.measures) for x in self.columns if x.measures and x.size]
        if len(done) < 2:
            return ""
        costs: dict[str, list[float]] = {
            "cache memory": [x.cache_bytes for _, x in done],
            "prefill": [x.timing.prefill for _, x in done],
            "first token, with encoder": [x.timing.first_token for _, x in done],
        }
        shares = {name: [value / values[0] for value in values] for name, values in costs.items()}
        plot = cost_plot([size for size, _ in done], shares)
        return markup.charts([markup.img_tag(plot, "Cost against budget")])

    def split_charts(self) -> str:
        splits = [(x.title, x.measures.split) for x in self.columns if x.measures and x.measures.split]
        if not splits:
            is_whole = all(x.measures for x in self.columns)
            hint = "Tick a cache method that evicts, such as snapkv, to chart what it holds in each layer."
            return markup.note(hint) if is_whole else ""
        plots = [markup.img_tag(cache_split_plot(*x), f"The cache of {x[0]}, by layer") for x in splits]
        return markup.note(SPLIT_LEGEND) + markup.charts(plots)


def prune_line(column: Column) -> str:
    plain = [f"{name}={_literal(value)}" for name, value in column.plan.items() if "." not in name]
    dotted = [f'"{name}": {_literal(value)}' for name, value in column.plan.items() if "." in name]
    return f"prune(model, {', '.join(plain)}{', **{' + ', '.join(dotted) + '}' if dotted else ''})"


def _literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _card(column: Column, badge: str, body: str) -> str:
    return f'<section class="vp-card"><h3>{escape(column.title)}{badge}</h3>{body}</section>'


def _badge(kind: str, text: str) -> str:
    return f'<span class="vp-badge vp-{kind}">{text}</span>'


def _unfinished_card(column: Column, ending: str) -> str:
    answer = f'<p class="vp-answer">{escape(column.answer)}</p>'
    if not ending:
        return _card(column, "", f'<div class="vp-blank"></div>{answer}')
    if not column.has_begun:
        return _card(column, _badge("open", "not run"), markup.note("The run ended before this one began."))
    mark = f'<p class="vp-cut">{ending.capitalize()} before the answer was finished.</p>'
    return _card(column, _badge("open", ending), f'<div class="vp-text">{answer}{mark}</div>')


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
            count = "under 1" if 0 < measures.kept_tokens < 1 else f"{value:.0f}"
            text = f"{count} of {measures.image_tokens}"
        elif name == "Cache":
            text = f"{value:.1f} MiB" if (value or 0) >= 1 else f"{measures.cache_bytes / 2**10:.0f} KiB"
        elif name == "Decode" and value is not None:
            text += " a token"
        whole = value if unpruned is None else costs(unpruned)[name]
        width = min(1, value / whole) if value and whole else 0
        rows.append(f'<div style="--share: {width:.0%}"><dt>{name}</dt><dd>{text}</dd></div>')
    return f"<dl>{''.join(rows)}</dl>"
