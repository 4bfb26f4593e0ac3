"""Turning `generate`'s `prediction` into a drafter for each row."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from vlmprune.engine.drafting.drafter import Drafter, Experience
from vlmprune.engine.drafting.reference import Reference, TextReference, TokenReference, Vocabulary
from vlmprune.errors import InputError
from vlmprune.models.markup import example_for

LONGEST_PREDICTION = 1_000_000  # characters or token ids
Prediction = str | list[int] | None


def read_predictions(given: Any, rows: int, vocabulary_size: int, has_tokenizer: bool) -> list[Prediction]:
    """One for each row. A single string serves every row."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is None or isinstance(given, str):
        given = [given] * rows
    if not isinstance(given, list | tuple):
        raise InputError(f"prediction must be a string or a list, not a {type(given).__name__}")
    if rows == 1 and (not given or isinstance(given[0], Integral)):
        given = [given]
    if len(given) != rows:
        raise InputError(
            f"prediction has {len(given)} entries, and must have one for each of the {rows} rows"
        )
    return [
        _checked(x.tolist() if hasattr(x, "tolist") else x, vocabulary_size, has_tokenizer) for x in given
    ]


def _checked(entry: Any, vocabulary_size: int, has_tokenizer: bool) -> Prediction:
    if entry is None:
        return None
    if not isinstance(entry, str | list | tuple):
        raise InputError(f"a row's prediction is a string, a list of token ids or None, not {entry!r:.60}")
    if len(entry) > LONGEST_PREDICTION:
        raise InputError(f"a prediction may have {LONGEST_PREDICTION:,} characters or token ids at most")
    if isinstance(entry, str):
        if not has_tokenizer:
            raise InputError(
                "a prediction in text must be tokenised: call prune(model, ..., processor=processor), "
                "or give token ids"
            )
        return entry
    for token in entry:
        if not isinstance(token, Integral) or not 0 <= int(token) < vocabulary_size:
            raise InputError(
                f"a prediction's token ids must be from 0 to {vocabulary_size - 1}, not {token!r:.60}"
            )
    return [int(token) for token in entry]


def drafters_for(predictions: Sequence[Prediction], tokenizer: Any) -> list[Drafter]:
    vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
    experience = Experience() if vocabulary is None else _rehearsed(vocabulary)

    def drafter(prediction: Prediction) -> Drafter:
        reference: Reference | None = None
        if isinstance(prediction, list) and prediction:
            return Drafter(TokenReference(prediction), vocabulary)
        if isinstance(prediction, str) and prediction.strip() and vocabulary is not None:
            reference = TextReference(prediction, vocabulary)
        return Drafter(reference, vocabulary, experience.copy())

    return [drafter(prediction) for prediction in predictions]


def _rehearsed(vocabulary: Vocabulary) -> Experience:
    """What is learned from an example of the model's markup, so that the first blocks are drafted too."""
    if (example := example_for({vocabulary.text(token) for token in vocabulary.closing})) is None:
        return Experience()
    text, answer = example
    drafter = Drafter(TextReference(text, vocabulary), vocabulary)
    for token in vocabulary.encode(answer):
        drafter.observe(token)
    return drafter.experience
