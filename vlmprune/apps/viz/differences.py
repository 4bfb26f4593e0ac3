"""An answer as HTML, marked where it differs from the unpruned one."""

import re
from difflib import SequenceMatcher
from html import escape

# A word, a document model's tag, a Chinese or Japanese character, or a sign; with the space before it.
WORD = re.compile(r"(\s*)(</?\w+>|[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|\S)")


def marked(answer: str, unpruned: str, is_cut: bool = False, unpruned_is_cut: bool = False) -> str:
    """Added words are marked, and omitted ones struck out. What lies past a cut is neither."""
    new, old = WORD.findall(answer), WORD.findall(unpruned)
    matcher = SequenceMatcher(None, [word for _, word in old], [word for _, word in new], autojunk=False)
    pieces = []
    for change, old_start, old_end, start, end in matcher.get_opcodes():
        is_last = (old_end, end) == (len(old), len(new))
        if change == "equal" or (change == "insert" and is_last and unpruned_is_cut):
            pieces.append(escape("".join(map("".join, new[start:end]))))
            continue
        if is_last and is_cut:
            old_end = min(old_end, old_start + end - start)
        pieces += [_tagged("del", old[old_start:old_end]), _tagged("mark", new[start:end])]
    return "".join(pieces)


def _tagged(tag: str, words: list[tuple[str, str]]) -> str:
    if not words:
        return ""
    text = escape("".join(map("".join, words)).lstrip())
    if tag == "del":  # the span holds the omission's space too, so that the answer is intact without it
        return f"<span>{words[0][0][:1]}<del>{text}</del></span>"
    return f"{words[0][0]}<mark>{text}</mark>"
