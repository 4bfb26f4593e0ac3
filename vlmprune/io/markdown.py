"""Turning a page reader's markup into Markdown, with docling-core."""

import re

OPEN_BLOCK = re.compile(r"<(?!loc_)(\w+)><loc_\d+>")
BOX = r"(?:<loc_\d+>){4}"
# A block that holds text and no other blocks: its opening, its name, and its text.
TEXT_BLOCK = re.compile(
    rf"(<(text|code|list_item|caption|footnote|formula|title|paragraph|section_header_level_\d)>{BOX}"
    r"(?:<_[\w+#]+_>)?)(.*?)(?=</\2>|</doctag>|<\w+><loc_|\Z)",
    re.DOTALL,
)
KEY_VALUES = re.compile(rf"<key_value_region>({BOX})(.*?)(?:</key_value_region>|\Z)", re.DOTALL)
BRACKETS = re.compile(r"<[^<>]*>|[<>]")
NUMBERED = re.compile(r"</?(loc|key|value|link|section_header_level)_\d+>|<_[\w+#]+_>")
FENCED = re.compile(r"(^```.*?^```$|\$\$.*?\$\$)", re.DOTALL | re.MULTILINE)  # code and formulas
HIDE = str.maketrans("<>", "\ufdd0\ufdd1")  # these two are reserved for a program's internal use
SHOW, SHOW_IN_CODE = {0xFDD0: "&lt;", 0xFDD1: "&gt;"}, {0xFDD0: "<", 0xFDD1: ">"}


def as_markdown(answer: str) -> str:
    """An answer that is in no markup that we know is returned as it is."""
    if answer.startswith("<doclang"):
        from docling_core.transforms.deserializer.doclang import DocLangDocDeserializer

        return DocLangDocDeserializer().deserialize_str(answer).export_to_markdown()
    if re.match(r"<(loc_\d+|fcel|ecel|ched)>", answer):  # asked for one block, a model leaves out its tag
        answer = f"<{'otsl' if '<nl>' in answer else 'code' if '<_' in answer else 'text'}>{answer}"
    if not answer.startswith(("<doctag>", "<otsl>")) and not OPEN_BLOCK.match(answer):
        return answer
    from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

    tags = DocTagsDocument.from_doctags_and_image_pairs([_closed(_protected(answer))], None)
    parts = FENCED.split(DoclingDocument.load_from_doctags(tags).export_to_markdown())
    return "".join(part.translate(SHOW_IN_CODE if i % 2 else SHOW) for i, part in enumerate(parts))


def _protected(doctags: str) -> str:
    """docling-core drops a form's fields and all that is in angle brackets, so those are disguised."""
    from docling_core.types.doc.tokens import DocumentToken

    known = set(DocumentToken.get_special_tokens())
    doctags = KEY_VALUES.sub(
        lambda x: f"<text>{x[1]}{' '.join(NUMBERED.sub(' ', x[2]).split())}</text>", doctags
    )
    doctags = TEXT_BLOCK.sub(lambda x: x[1] + x[3].translate(HIDE), doctags)
    return BRACKETS.sub(
        lambda x: x[0] if x[0] in known or NUMBERED.match(x[0]) else x[0].translate(HIDE), doctags
    )


def _closed(doctags: str) -> str:
    """docling-core would drop the block in which an answer was cut short."""
    names = {*OPEN_BLOCK.findall(doctags), "otsl", "ordered_list", "unordered_list"}
    starts = {name: doctags.rfind(f"<{name}>") for name in names}
    unclosed = [name for name, start in starts.items() if start >= 0 and f"</{name}>" not in doctags[start:]]
    return doctags + "".join(f"</{name}>" for name in sorted(unclosed, key=starts.__getitem__, reverse=True))
