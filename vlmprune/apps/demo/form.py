"""What a visitor filled in. Values arrive as the browser sent them, so each is checked before use."""

from dataclasses import dataclass
from typing import Any

from vlmprune.apps.demo.uploads import Page, from_json
from vlmprune.errors import InputError
from vlmprune.io.limits import MAX_DEMO_CHARACTERS, MAX_DEMO_IMAGES

SHORTEST_ANSWER, LONGEST_ANSWER = 2, 1024
PERCENTS = (75, 50, 25, 10, 5)


@dataclass(frozen=True)
class Form:
    visitor: Any
    pages: list[Page]
    question: str
    k: int
    max_new_tokens: int

    @classmethod
    def checked(cls, visitor: Any, layers: int, images: str, question: Any, k: Any, length: Any) -> "Form":
        pages, question = from_json(images), question or ""
        if not pages:
            raise InputError("add an image, or pick an example")
        if len(pages) > MAX_DEMO_IMAGES:
            raise InputError(f"there are {len(pages)} images, and the limit is {MAX_DEMO_IMAGES}")
        if not question.strip():
            raise InputError("the question is empty")
        if len(question) > MAX_DEMO_CHARACTERS:
            raise InputError(
                f"the question has {len(question):,} characters, and the limit is {MAX_DEMO_CHARACTERS:,}"
            )
        k = in_range("FastV's layer k, under Settings,", k, 0, layers - 1)
        length = in_range("the longest answer, under Settings,", length, SHORTEST_ANSWER, LONGEST_ANSWER)
        return cls(visitor, pages, question, k, length)


def in_range(name: str, value: Any, least: int, most: int) -> int:
    """A slider's number box can be emptied, and takes any number."""
    if value not in range(least, most + 1):
        found = "but its box is empty" if value is None else f"not {value}"
        raise InputError(f"{name} must be a whole number from {least} to {most}, {found}")
    return int(value)


def share_of(percent: Any) -> float:
    if percent not in PERCENTS:
        raise InputError(f"choose a budget of {', '.join(f'{x}%' for x in PERCENTS)}")
    return float(percent / 100)
