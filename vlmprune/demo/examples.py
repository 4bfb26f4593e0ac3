"""The examples on the page: a public-domain photograph, and a receipt that is drawn here."""

import shutil
from pathlib import Path

from vlmprune.evaluate.tasks.generated import dense_text
from vlmprune.pictures import SAMPLE_PICTURE


def write_examples(folder: Path) -> dict[str, tuple[list[str], str]]:
    """By title: picture files, and a question."""
    photo, receipt, item = (
        str(shutil.copy(SAMPLE_PICTURE, folder)),
        str(folder / "receipt.png"),
        dense_text(0, 0),
    )
    item.draw()[0].save(receipt)
    return {
        "A photo": ([photo], "Describe this image in one sentence."),
        "Small print": ([receipt], item.question),
        "Two pictures": ([photo, receipt], "What does each picture show?"),
    }
