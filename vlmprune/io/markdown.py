"""Turning a page reader's markup into Markdown, with docling-core."""

import re

OPEN_BLOCK = re.compile(r"<(\w+)><loc_\d+>")
BRACKETS = re.compile(r"<[^<>]*>|[<>]")
NUMBERED = re.compile(r"</?(loc|key|value|link|section_header_level)_\d+>|<_[\w+#]+_>")
FENCED = re.compile(r"(^```.*?^```$|\$\$.*?\$\$)", re.DOTALL | re.MULTILINE)  # code and formulas
HIDE = str.maketrans("<>", "\ufdd0\ufdd1")  # these are reserved for a program's internal use
SHOW, SHOW_IN_CODE = {0xFDD0: "&lt;", 0xFDD1: "&gt;"}, {0xFDD0: "<", 0xFDD1: ">"}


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
    from docling_core.types.doc.tokens import DocumentToken

    # docling-core deletes whatever stands in angle brackets, so those of the page's own text are disguised.
    known = set(DocumentToken.get_special_tokens())
    disguised = BRACKETS.sub(
        lambda x: x[0] if x[0] in known or NUMBERED.match(x[0]) else x[0].translate(HIDE), answer
    )
    tags = DocTagsDocument.from_doctags_and_image_pairs([_closed(disguised)], None)
    parts = FENCED.split(DoclingDocument.load_from_doctags(tags).export_to_markdown())
    return "".join(part.translate(SHOW_IN_CODE if i % 2 else SHOW) for i, part in enumerate(parts))


def _closed(doctags: str) -> str:
    """docling-core would drop the block in which an answer was cut short."""
    starts = {name: doctags.rfind(f"<{name}>") for name in OPEN_BLOCK.findall(doctags)}
    starts |= {name: doctags.rfind(f"<{name}>") for name in ("ordered_list", "unordered_list")}
    unclosed = [name for name, start in starts.items() if start >= 0 and f"</{name}>" not in doctags[start:]]
    return doctags + "".join(f"</{name}>" for name in sorted(unclosed, key=starts.__getitem__, reverse=True))
