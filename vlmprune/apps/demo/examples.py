"""The examples on the page: a public-domain photograph, and a receipt that is drawn here."""

import shutil
from pathlib import Path

from vlmprune.apps.evaluate.tasks.generated import dense_text
from vlmprune.io.images import SAMPLE_IMAGE


def write_examples(folder: Path) -> dict[str, tuple[list[str], str]]:
    """By title: image files, and a question."""
    photo, receipt, item = (
        str(shutil.copy(SAMPLE_IMAGE, folder)),
        str(folder / "receipt.png"),
        dense_text(0, 0),
    )
    item.draw()[0].save(receipt)
    return {
        "A photo": ([photo], "Describe this image in one sentence."),
        "Small print": ([receipt], item.question),
        "Two images": ([photo, receipt], "What does each image show?"),
    }
