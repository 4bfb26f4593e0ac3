"""The questions to tune on, and those held out."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

from vlmprune.errors import InputError, OptionError
from vlmprune.evaluate.tasks.entry import FILE_SUFFIXES
from vlmprune.evaluate.tasks.metrics import DEFAULT_METRIC
from vlmprune.evaluate.tasks.rows import Row, read_rows

LEAST_GROUPS = 4  # two on each side, for an interval


def read_items(paths: Sequence[str], prompt: str | None, metric: str | None) -> list[Row]:
    """From one question file, or from images that all get the same prompt."""
    if not any(path.lower().endswith(FILE_SUFFIXES) for path in paths):
        if prompt is None:
            raise OptionError("images need a --prompt to ask of each; or give a file of questions")
        if folder := next((path for path in paths if Path(path).is_dir()), None):
            raise InputError(f"{folder} is a folder: name the images in it, as in {Path(folder, '*.jpg')}")
        files = dict.fromkeys(str(Path(path).expanduser().resolve()) for path in paths)
        return [Row(path, [path], prompt, [], DEFAULT_METRIC) for path in files]
    if len(paths) > 1 or prompt is not None:
        raise OptionError(
            "a question file names its own images and questions: give it alone, with no --prompt"
        )
    return read_rows(Path(paths[0]).expanduser(), metric, limit=0, needs_answers=False)


def split(rows: Sequence[Row], limit: int, seed: int) -> tuple[list[Row], list[Row]]:
    """A random sample in two halves that share no image."""
    sample = Random(seed).sample(
        [row for row in rows if row.images], min(limit, sum(bool(x.images) for x in rows))
    )
    groups = sorted(by_image(sample), key=len, reverse=True)
    if len(groups) < LEAST_GROUPS:
        raise InputError(
            f"tuning needs questions on {LEAST_GROUPS} or more separate images, to hold some out, and has "
            f"{len(groups)}; 50 or more give a result to trust"
        )
    halves: tuple[list[Row], list[Row]] = [], []
    for number, group in enumerate(groups):
        (halves[number % 2] if number < LEAST_GROUPS else min(halves, key=len)).extend(group)
    return halves


def by_image(rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that share an image, even through other rows, go together."""
    groups: list[tuple[set[str], list[Row]]] = []
    for row in rows:
        joined = [group for group in groups if not group[0].isdisjoint(row.images)]
        groups = [group for group in groups if group[0].isdisjoint(row.images)]
        images = set(row.images).union(*(own for own, _ in joined))
        groups.append((images, [*(x for _, members in joined for x in members), row]))
    return [members for _, members in groups]
