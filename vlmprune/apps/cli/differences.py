"""Two answers side by side, on a terminal."""

import shutil
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from vlmprune.apps.cli.output import one_line
from vlmprune.measure.agreement import AGREEMENT, TAG

MOST_LINES, WORDS_BEFORE = 6, 6


def side_by_side(
    differences: Sequence[Mapping[str, Any]], title: str = "The worst differences"
) -> Iterator[str]:
    width = max(20, (min(shutil.get_terminal_size((100, 24)).columns, 160) - 5) // 2)
    if differences:
        yield from ("", f"{title}:", f"  {'unpruned':<{width}} | pruned")
    for pair in differences:
        question = textwrap.shorten(one_line(pair["question"]), 60, placeholder=" ...")
        yield f"{one_line(pair['item'])} ({pair[AGREEMENT]:.0%} agreement): {question}"
        columns = [
            textwrap.wrap(one_line(text), width, max_lines=MOST_LINES, placeholder=" ...") or ["(nothing)"]
            for text in excerpts(pair["unpruned_answer"], pair["answer"], MOST_LINES * width)
        ]
        yield from (
            f"  {left:<{width}} | {right}".rstrip() for left, right in zip_longest(*columns, fillvalue="")
        )
    if differences:
        yield ""


def excerpts(first: str, second: str, room: int) -> list[str]:
    """Answers longer than `room` are shown without markup, from just before their largest difference."""
    from rapidfuzz.distance import Levenshtein

    if max(len(first), len(second)) <= room:
        return [first, second]
    words = [TAG.sub(" ", text).split() for text in (first, second)]
    if words[0] == words[1]:  # only the markup differs
        words = [text.replace("><", "> <").split() for text in (first, second)]
    changes = [x for x in Levenshtein.opcodes(*words) if x.tag != "equal"]
    largest = max(
        changes, key=lambda x: max(x.src_end - x.src_start, x.dest_end - x.dest_start), default=None
    )
    starts = (0, 0) if largest is None else (largest.src_start, largest.dest_start)
    return [
        "... " * (start > WORDS_BEFORE) + " ".join(own[max(0, start - WORDS_BEFORE) :])
        for own, start in zip(words, starts, strict=True)
    ]
