"""MileBench's rules for scoring an answer (arXiv:2404.18532).

Choices are scored by accuracy, needles by a word match, MMCoQA by a substring match, and the rest by ROUGE-L.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from lmms_eval.tasks._task_utils.vqa_eval_metric import EvalAIAnswerProcessor

NEEDLE_SETS = ("TextNeedleInAHaystack", "ImageNeedleInAHaystack")


def normalised(text: str) -> str:
    """Apply VQA's rules for punctuation, and lower the letters. Articles and number words stay."""
    line = text.replace("\n", " ").replace("\t", " ").strip()
    return str(EvalAIAnswerProcessor().process_punctuation(line)).strip("'").strip().lower()


def option_letter(index: int) -> str:
    """Options are lettered from A to Z, and then AA, AB and so on."""
    rounds, place = divmod(index, len(ascii_uppercase))
    return (option_letter(rounds - 1) if rounds else "") + ascii_uppercase[place]


def score_answer(set_name: str, answer: str, reference: str, options: Sequence[str] = ()) -> float:
    """Return a score from 0 to 1. An open-ended question has no `options`."""
    answer, reference, options = normalised(answer), normalised(reference), [normalised(x) for x in options]
    if set_name in NEEDLE_SETS:
        return float(reference in answer.split())
    if set_name == "MMCoQA":
        return float(reference in answer)
    if not options:
        return rouge_l(answer, reference)
    return float(chosen_letter(answer, options) == option_letter(options.index(reference)))


def chosen_letter(answer: str, options: Sequence[str]) -> str:
    """Read a choice from a normalised answer, by the first of MileBench's rules that applies."""
    if not answer:
        return "C"
    letters = [option_letter(index) for index in range(len(options))]
    searches = (
        (answer, [f"{letter.lower()} {option}" for letter, option in zip(letters, options, strict=True)]),
        (answer.replace(" ", ""), [option.replace(" ", "") for option in options]),
    )
    for text, phrases in searches:
        if found := [(text.index(phrase), index) for index, phrase in enumerate(phrases) if phrase in text]:
            return letters[min(found)[1]]
    if answer.upper() in letters:
        return answer.upper()
    return "".join(character for character in answer.upper() if character in letters)


def rouge_l(answer: str, reference: str) -> float:
    """ROUGE-L's F as the `rouge` package defines it, which differs from the usual one.

    Texts are split into sentences at every full stop, and a word counts once however often it occurs.
    """
    said, wanted = ([part.split() for part in text.split(".")] for text in (answer, reference))
    shared = {word for pair in product(wanted, said) for word in _common_subsequence(*pair)}
    sizes = (len({word for sentence in text for word in sentence}) for text in (said, wanted))
    return 2 * len(shared) / sum(sizes) if shared else 0.0


def _common_subsequence(reference: Sequence[str], answer: Sequence[str]) -> tuple[str, ...]:
    """Return a longest one. Ties can change the count of distinct words, so they go as in the package."""
    row: list[tuple[str, ...]] = [()] * (len(answer) + 1)
    for word in reference:
        above, row = row, [()]
        for place, other in enumerate(answer):
            row.append((*above[place], word) if word == other else max(row[-1], above[place + 1], key=len))
    return row[-1]


def mean_of_sets(items: Sequence[Mapping[str, Any]]) -> float:
    """Each set weighs the same in a column, whatever its size."""
    names = dict.fromkeys(item["set"] for item in items)
    return fmean(fmean(item["score"] for item in items if item["set"] == name) for name in names)
