"""Comparing a transcription with the page's text layer, to find invented and omitted passages.

Only letters and digits are compared, in short runs that may lie anywhere in the other text. So markup,
spacing, hyphenation, reading order and a misread letter do not count.
"""

import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from vlmprune.measure.agreement import UNSPACED

RUN = 10  # the characters in a row that two texts must share for those to match
LEAST_PASSAGE = 30  # unmatched characters, about six words
LONGEST_BRIDGE = 14  # a passage goes on across a match of up to this length, which may be chance
WIDE = 3  # a Chinese or Japanese character counts as this many
LONGEST_HEADER = 90  # characters; many readers leave out a page's first and last line
MOST_PASSAGES, LONGEST_QUOTE = 10, 300  # that an answer's line holds
# Formulas are spelled differently from their glyphs, and an image's description is not on the page.
NOT_ON_THE_PAGE = re.compile(
    r"<formula>.*?</formula>|\$\$.*?\$\$|\$[^$\n]*[\\^_][^$\n]*\$|\\\[.*?\\\]|!\[[^\]\n]*\]\([^)\n]*\)"
    r"|</?(?:table|tr|td|th|div|img|span|location)\b[^<>]*>|&\w+;|<_\w+_>",
    re.DOTALL,
)
MARKUP = re.compile(r"</?(?:loc_\d+|[a-z_]+\d?)/?>")
ASKS_FOR_ALL = re.compile(
    r"\b(transcribe|transcription|ocr|text recognition)\b|\bconvert\b.*\b(markdown|docling|text|html)\b"
    r"|\b(read|extract) (all )?(of )?(the |this )?(whole |full )?text\b"
    r"|^\W*(read|convert) (the|this) (whole )?(page|document)\W*$",
    re.IGNORECASE,
)
ASKS_FOR_PART = re.compile(
    r"\?|\b(summar\w+|translat\w+|json|the (first|last|title|total|date|name)|only the (?!text)\w+"
    r"|(transcribe|convert|read|ocr) th(e|is) (table|chart|formula|code|heading|line))\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Text:
    source: str
    letters: str  # its letters and digits, in lower case and without accents
    origins: list[int]  # the place of each of those in `source`
    segments: list[tuple[int, int]]  # its lines and table cells, as ranges of `letters`

    @classmethod
    def of(cls, source: str, is_answer: bool) -> "_Text":
        plain = source
        for pattern in (NOT_ON_THE_PAGE, MARKUP) if is_answer else ():
            plain = pattern.sub(lambda found: "\n" * len(found[0]), plain)
        letters, origins, segments = list[str](), list[int](), list[tuple[int, int]]()
        for segment in re.finditer(r"[^\n|]+", plain):
            start = len(letters)
            for place, character in enumerate(segment[0], segment.start()):
                own = [x for x in unicodedata.normalize("NFKD", character).casefold() if x.isalnum()]
                own *= WIDE if re.match(f"[{UNSPACED}]", character) else 1
                letters += own
                origins += [place] * len(own)
            if len(letters) > start:
                segments.append((start, len(letters)))
        return cls(source, "".join(letters), origins, segments)

    def matched_in(self, other: "_Text") -> np.ndarray:
        """For each letter: whether the `other` text has it too."""
        matched = np.zeros(len(self.letters), dtype=bool)
        runs = {other.letters[i : i + RUN] for i in range(len(other.letters) - RUN + 1)}
        for i in range(len(self.letters) - RUN + 1):
            if self.letters[i : i + RUN] in runs:
                matched[i : i + RUN] = True
        # A table's cells may be shorter than a run, and come in another order.
        for start, stop in self.segments:
            if stop - start < RUN and self.letters[start:stop] in other.letters:
                matched[start:stop] = True
        for cell in {other.letters[start:stop] for start, stop in other.segments if 1 < stop - start < RUN}:
            for found in re.finditer(cell, self.letters):
                matched[found.start() : found.end()] = True
        return matched

    def passages(self, matched: np.ndarray) -> list[str]:
        stretches: list[list[int]] = []  # of each: its start, its end, and its unmatched letters
        place = 0
        for is_matched, run in groupby(matched.tolist()):
            start, place = place, place + len(list(run))
            if is_matched:
                continue
            if not stretches or start - stretches[-1][1] > LONGEST_BRIDGE:
                stretches.append([start, place, 0])
            stretches[-1][1:] = place, stretches[-1][2] + place - start
        found = [x for x in stretches if x[2] >= max(LEAST_PASSAGE, (x[1] - x[0]) / 3)]
        return [self.source[self.origins[start] : self.origins[stop - 1] + 1] for start, stop, _ in found]


def unmatched_passages(answer: str, layer: str, prompt: str, page_prompt: str | None) -> dict[str, list[str]]:
    """The passages that the answer `added`, and those of the text layer that it `omitted`.

    The result is empty if there are none, if the answer is no transcription, or if the layer is garbled.
    """
    if (prompt != page_prompt and ASKS_FOR_PART.search(prompt)) or is_garbled(layer):
        return {}
    written, page = _Text.of(answer, True), _Text.of(layer, False)
    covered = page.matched_in(written)
    is_asked_for = prompt == page_prompt or ASKS_FOR_ALL.search(prompt) is not None
    # A prompt in other words, or another language, is known by an answer that copies most of the page.
    if not is_asked_for and (covered.mean() < 0.5 or len(page.letters) < 3 * LEAST_PASSAGE):
        return {}
    for start, stop in (page.segments[0], page.segments[-1]) if len(page.segments) > 4 else ():
        covered[start:stop] |= stop - start <= LONGEST_HEADER
    omitted = page.passages(covered)
    if re.search(
        r"<picture>|<chart>|<formula>|!\[|\$\$", answer
    ):  # their labels and symbols are in the layer
        omitted = [x for x in omitted if re.search(rf"(?:[^\W\d]{{2,}},? ){{5}}|[{UNSPACED}]{{10}}", x)]
    found = {"added": written.passages(written.matched_in(page)), "omitted": omitted}
    quotes = {name: [x[:LONGEST_QUOTE] for x in own[:MOST_PASSAGES]] for name, own in found.items()}
    return quotes if any(found.values()) else {}


def is_garbled(layer: str) -> bool:
    """Whether a text layer is nearly empty, or its fonts map their glyphs to the wrong letters."""
    visible = "".join(layer.split())
    readable = sum(x.isalnum() for x in visible)
    broken = sum(x == "\ufffd" or unicodedata.category(x) in ("Cc", "Co", "Cn") for x in visible)
    prose = len(re.sub(r"\.{3,}|[-_=]{3,}", "", visible))  # without leaders and rules
    if readable < RUN or readable < 0.5 * prose or broken > 0.05 * len(visible) or layer.count("(cid:") > 3:
        return True
    latin = re.sub("[^a-z]", "", unicodedata.normalize("NFKD", visible).lower())
    vowels = sum(map(latin.count, "aeiouy"))
    return len(latin) > max(200, 0.8 * readable) and not 0.25 < vowels / len(latin) < 0.6
