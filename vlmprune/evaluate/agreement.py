"""Comparing an answer with the unpruned model's, where there is no label."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

AGREEMENT = "agreement"
LONG_ANSWER_TOKENS = 256
MOST_DIFFERENCES = 5
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts whose characters each count as a word
WORD = re.compile(rf"(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[{UNSPACED}]|[^\W{UNSPACED}]+")
TAG = re.compile(r"</?\|?[A-Za-z_][\w|-]*/?>")


def agreement(answer: str, unpruned: str) -> float:
    """The share of words that two answers have in common, in order. A number is one word.

    It is a longest common subsequence, so a line that is lost or changed costs only its own words. Markup is
    left out if there is anything else: a document's coordinates would outnumber its words.
    """
    from rapidfuzz.distance import Indel

    for texts in ([TAG.sub(" ", text) for text in (answer, unpruned)], (answer, unpruned)):
        if any(words := [WORD.findall(text.casefold()) for text in texts]):
            return float(Indel.normalized_similarity(*words))
    return float(answer == unpruned)


def worst_differences(pairs: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Of mappings with an `answer` and an `unpruned_answer`: those that agree least, and how far they do."""
    changed = [
        {**pair, AGREEMENT: agreement(pair["answer"], pair["unpruned_answer"])}
        for pair in pairs
        if pair["answer"] != pair["unpruned_answer"]
    ]
    return sorted(changed, key=lambda pair: pair[AGREEMENT])[:MOST_DIFFERENCES]
