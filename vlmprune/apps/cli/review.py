"""`vlmprune report answers.jsonl`"""

import argparse
from pathlib import Path

from vlmprune.apps.batch.exports import EXPORT_SUFFIXES, STORE_SUFFIXES, store_for
from vlmprune.apps.cli.output import say
from vlmprune.errors import InputError, OptionError
from vlmprune.io.files import write_text

SIGNATURE = b"<!-- Written by vlmprune report. -->\n"


def is_answers_file(path: Path) -> bool:
    """Whether it names the `--out` of `run --each`, and not the results of `eval`."""
    suffix = path.suffix.lower()
    return (
        not path.is_dir()
        and suffix in (*STORE_SUFFIXES, *EXPORT_SUFFIXES)
        and (bool(suffix) or path.exists())
    )


def review(arguments: argparse.Namespace) -> None:
    from vlmprune.apps.batch.answers_file import AnswersFile
    from vlmprune.apps.batch.review import review_page

    store = store_for(arguments.results)
    out = arguments.out or arguments.results.with_suffix(".html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"--out must name an .html file for a page of answers, not {out}")
    if out.exists() and not (out.is_file() and out.read_bytes().endswith(SIGNATURE)):
        raise InputError(f"{out} exists, and was not written by this command: choose another --out")
    if not store.is_file():
        raise InputError(f"there is no file of answers at {store}")
    if not (lines := list(AnswersFile(store).read())):
        raise InputError(f"{store} holds no answers")
    try:
        page = review_page(lines, store.resolve().parent, arguments.results.name)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{store} has a line with a missing or mistyped field: {error}") from None
    write_text(out, page + SIGNATURE.decode())
    say(f"Saved a page of {len(lines):,} answers in {out}")
