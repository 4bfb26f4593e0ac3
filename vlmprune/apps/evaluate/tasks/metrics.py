"""The metrics for users' own files. lmms-eval does the comparing wherever it has the metric."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from vlmprune.apps.evaluate.tasks.transcript import transcript_score

QUESTION = "{question}"  # in an instruction that should not simply follow it
TRANSCRIPT = "transcript"
SHORT = "Answer the question using a single word or phrase."


def _bare(text: str) -> str:
    """Chat models end even a number with a full stop, which is no part of the answer."""
    return text.strip().removesuffix(".").strip()


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:['-]\w+)*", text.lower())


def _exact(prediction: str, answers: Sequence[str]) -> float:
    from lmms_eval.api.metrics import exact_match_hf_evaluate as match

    # Punctuation counts, or 1.5 would equal 15.
    return max(
        float(match([_bare(prediction)], [_bare(x)], ignore_case=True)["exact_match"]) for x in answers
    )


def _relaxed(prediction: str, answers: Sequence[str]) -> float:
    from lmms_eval.tasks.chartqa.utils import relaxed_correctness

    return float(any(relaxed_correctness(_bare(prediction), _bare(answer)) for answer in answers))


def _vqa(prediction: str, answers: Sequence[str]) -> float:
    from lmms_eval.tasks.textvqa.utils import textvqa_process_results

    doc = {"answers": list(answers), "question_id": 0}
    return float(textvqa_process_results(doc, [prediction])["exact_match"])


def _anls(prediction: str, answers: Sequence[str]) -> float:
    from lmms_eval.api.metrics import anls

    return float(anls([_bare(answer) for answer in answers], [_bare(prediction)])["anls"])


def _yes_no(prediction: str, answers: Sequence[str]) -> float:
    return float(any(_words(prediction)[:1] == _words(answer) for answer in answers))


def _contains(prediction: str, answers: Sequence[str]) -> float:
    """As a whole word or number: 12 is not in 120 or 12.5."""
    text = " ".join(prediction.lower().split())
    wanted = (re.escape(" ".join(_bare(answer).lower().split())) for answer in answers)
    return float(any(re.search(rf"(?<!\w)(?<!\d[.,]){answer}(?!\w|[.,]\d)", text) for answer in wanted))


def _caption(prediction: str, answers: Sequence[str]) -> dict[str, list[str]]:
    return {"caption": [" ".join(_words(prediction))], "references": [" ".join(_words(x)) for x in answers]}


def cider(items: Sequence[dict[str, list[str]]]) -> float:
    """The scorer that lmms-eval uses, with a plain word splitter in place of its Java one."""
    from pycocoevalcap.cider.cider import Cider

    references, captions = (
        {i: item[key] for i, item in enumerate(items)} for key in ("references", "caption")
    )
    return float(Cider().compute_score(references, captions)[0])


@dataclass(frozen=True)
class Metric:
    score: Callable[[str, Sequence[str]], Any]
    instruction: str = SHORT
    max_new_tokens: int = 32
    aggregate: Callable[[Sequence[Any]], float] = fmean
    reads_markup: bool = False  # whether an answer keeps its tags, which part the cells of a table


METRICS = {
    "exact": Metric(_exact),
    "relaxed": Metric(_relaxed, "Answer the question with a single word.", 16),
    "vqa": Metric(_vqa, max_new_tokens=16),
    "anls": Metric(_anls),
    "yes_no": Metric(_yes_no, "Answer yes or no.", 4),
    "contains": Metric(_contains),
    "caption": Metric(_caption, "", 64, cider),
    TRANSCRIPT: Metric(transcript_score, "", 2048, reads_markup=True),
}
DEFAULT_METRIC = "exact"


def instructed(question: str, instruction: str) -> str:
    template = instruction if QUESTION in instruction else f"{QUESTION}\n{instruction}"
    return template.replace(QUESTION, question).strip()
