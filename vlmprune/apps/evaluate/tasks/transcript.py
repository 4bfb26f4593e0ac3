"""Scoring a transcription against its page's own text."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from vlmprune.measure.agreement import TAG, UNSPACED

WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")


def word_pairs(text: str) -> set[tuple[str, str]]:
    """Markup, case and punctuation are left out. A lone word pairs with nothing, and so still counts."""
    words = WORD.findall(unicodedata.normalize("NFKC", TAG.sub(" ", text)).casefold())
    return set(pairwise(words if len(words) != 1 else [*words, ""]))


def transcript_score(prediction: str, answers: Sequence[str]) -> float:
    """The F1 of distinct pairs: invented text costs, a loop gains nothing, and blocks have no order."""
    own = word_pairs(prediction)
    return max(2 * len(own & x) / (len(own) + len(x)) if own or x else 1.0 for x in map(word_pairs, answers))
