"""The questions to tune on, and those held out."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

from vlmprune.apps.evaluate.tasks.metrics import TRANSCRIPT
from vlmprune.apps.evaluate.tasks.pages import page_rows
from vlmprune.apps.evaluate.tasks.records import FILE_SUFFIXES
from vlmprune.apps.evaluate.tasks.rows import Row, read_rows
from vlmprune.errors import InputError, OptionError

LEAST_GROUPS = 4  # two on each side
TUNING_SHARE = 0.25  # of the images; most are held out, as only those can show that a plan is safe
MOST_CALIBRATED = 8  # images


def read_items(
    paths: Sequence[str],
    prompt: str | None,
    metric: str | None,
    pages: str | None = None,
    encoding: str | None = None,
) -> list[Row]:
    """From one question file, or from images, documents and folders, whose pages all get the same prompt."""
    if not any(path.lower().endswith(FILE_SUFFIXES) for path in paths):
        if prompt is None:
            raise OptionError("images need a --prompt to ask of each; or give a file of questions")
        if encoding is not None:
            raise OptionError("--encoding is for a file of questions, and none was given")
        return page_rows(paths, prompt, pages, metric if metric == TRANSCRIPT else None)
    if len(paths) > 1 or prompt is not None or pages is not None:
        raise OptionError(
            "a question file names its own images and questions: give it alone, with no --prompt or --pages"
        )
    return read_rows(Path(paths[0]).expanduser(), metric, limit=0, needs_answers=False, encoding=encoding)


def sample(rows: Sequence[Row], limit: int, seed: int) -> list[Row]:
    """A random sample of the rows that have an image."""
    if not (usable := [row for row in rows if row.images]):
        raise InputError("no question has an image, so there is nothing to prune")
    return Random(seed).sample(usable, min(limit, len(usable)))


def split(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """The rows to tune on and those to hold out, which share no image."""
    groups = by_image(rows)
    if len(groups) < LEAST_GROUPS:
        raise InputError(
            f"tuning needs questions on {LEAST_GROUPS} or more separate images, so that some can be "
            f"held out, and has {len(groups)}. At the default floor, it needs over 100 images to show that "
            "a plan is safe"
        )
    Random(0).shuffle(groups)  # those with many questions tend to come last
    count = max(LEAST_GROUPS // 2, int(len(groups) * TUNING_SHARE))
    return [x for group in groups[:count] for x in group], [x for group in groups[count:] for x in group]


def to_calibrate(rows: Sequence[Row]) -> list[Row]:
    """One question on each of the first few images."""
    return [group[0] for group in by_image(rows)[:MOST_CALIBRATED]]


def calibration_split(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """The rows to measure on, and those of the other images, which are at least half."""
    groups = by_image(rows)
    if not (count := min(MOST_CALIBRATED, len(groups) // 2)):
        raise InputError(
            "--calibrate needs 2 or more separate images or pages: some to measure, some to test"
        )
    return [group[0] for group in groups[:count]], [row for group in groups[count:] for row in group]


def by_image(rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that share an image, even through other rows, go together."""
    groups: list[tuple[set[str], list[Row]]] = []
    for row in rows:
        joined = [group for group in groups if not group[0].isdisjoint(row.images)]
        groups = [group for group in groups if group[0].isdisjoint(row.images)]
        images = set(row.images).union(*(own for own, _ in joined))
        groups.append((images, [*(x for _, members in joined for x in members), row]))
    return [members for _, members in groups]
