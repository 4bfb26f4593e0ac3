"""Comparing an answer with the unpruned model's, where there is no label."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

AGREEMENT = "agreement"
LONG_ANSWER_TOKENS = 256
MOST_DIFFERENCES = 5
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts whose characters each count as a word
TAG = re.compile(r"</?\|?[A-Za-z_][\w|-]*/?>")
COORDINATE = re.compile(r"<loc_?\d+>")
WORD = re.compile(rf"{TAG.pattern}|[{UNSPACED}]|<?[^\s<{UNSPACED}]+|<")
PUNCTUATION = ".,;:!?\"'\u3001\u3002\uff0c\uff01\uff1f"  # around a word; signs, currencies and brackets count


def agreement(answer: str, unpruned: str) -> float:
    """The share of words that two answers have in common, in order. A tag is a word.

    It is a longest common subsequence, so a line that is lost or changed costs only its own words. A
    document's coordinates are left out if there is anything else, as they would outnumber its words.
    """
    from rapidfuzz.distance import Indel

    for texts in ([COORDINATE.sub(" ", text) for text in (answer, unpruned)], (answer, unpruned)):
        if any(words := [_words(text) for text in texts]):
            return float(Indel.normalized_similarity(*words))
    return float(answer == unpruned)


def _words(text: str) -> list[str]:
    words = (word.rstrip(PUNCTUATION).lstrip("\"'") for word in WORD.findall(text.casefold()))
    return list(filter(None, words))


def worst_differences(pairs: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Of mappings with an `answer` and an `unpruned_answer`: those that agree least, and how far they do."""
    changed = [
        {**pair, AGREEMENT: agreement(pair["answer"], pair["unpruned_answer"])}
        for pair in pairs
        if pair["answer"] != pair["unpruned_answer"]
    ]
    return sorted(changed, key=lambda pair: pair[AGREEMENT])[:MOST_DIFFERENCES]
