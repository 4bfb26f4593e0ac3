"""Turning a page reader's markup into Markdown, with docling-core."""

import re

OPEN_BLOCK = re.compile(r"<(\w+)><loc_\d+>")


def as_markdown(answer: str) -> str:
    """An answer that is in no markup that we know is returned as it is."""
    if answer.startswith("<doclang"):
        from docling_core.transforms.deserializer.doclang import DocLangDocDeserializer

        return DocLangDocDeserializer().deserialize_str(answer).export_to_markdown()
    if answer.startswith(("<fcel>", "<ecel>", "<ched>")):  # a bare table
        answer = f"<doctag><otsl>{answer}</otsl></doctag>"
    if not answer.startswith("<doctag>") and not OPEN_BLOCK.match(answer):
        return answer
    from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

    tags = DocTagsDocument.from_doctags_and_image_pairs([_closed(answer)], None)
    return DoclingDocument.load_from_doctags(tags).export_to_markdown()


def _closed(doctags: str) -> str:
    """docling-core would drop the block in which an answer was cut short."""
    starts = {name: doctags.rfind(f"<{name}>") for name in OPEN_BLOCK.findall(doctags)}
    starts |= {name: doctags.rfind(f"<{name}>") for name in ("ordered_list", "unordered_list")}
    unclosed = [name for name, start in starts.items() if start >= 0 and f"</{name}>" not in doctags[start:]]
    return doctags + "".join(f"</{name}>" for name in sorted(unclosed, key=starts.__getitem__, reverse=True))
