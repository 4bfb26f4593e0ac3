"""Following an answer through the prediction that it is expected to resemble.

Text is matched by characters with the whitespace removed, because a prediction and an answer break their
lines and tokenise differently.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

TAIL = 32  # the characters at the end of an answer that are searched for
# For each length of a match: how far behind and ahead of the last place it may lie. None is anywhere.
SEARCHES = ((TAIL, None, None), (16, None, None), (10, None, None), (6, 60, 400), (3, 0, 30), (1, 0, 2))
SURE = 12  # after a match of this many characters, no other place is considered
LONGEST_TAG = 6  # tokens between < and >
SNIPPET = 24  # the characters that are tokenised to find one token
SHORT_LINE = 0.85  # a line below this share of its neighbours' length probably ends a paragraph
PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
GAP = re.compile(r"(?<=[a-z])-\n(?=[a-z])|\s+")  # whitespace, or a hyphen that breaks a word
Guess = tuple[Hashable, Hashable, int]  # a kind of guess, the details of its situation, and the token


class Place(NamedTuple):
    """Where an answer stands in its prediction."""

    at: int = 0  # the next character of the prediction
    matched: int = SURE  # how many characters before that agree with the answer
    strayed: int = 0  # the tokens since the last that agreed
    tail: str = ""  # the end of the answer, without markup
    in_tag: int = 0  # the tokens since a < that the prediction lacks
    after_markup: bool = True
    space: str = ""  # the whitespace that the answer ends with
    partial: tuple[int, ...] = ()  # tokens that hold only the first bytes of a character


class Vocabulary:
    """The tokenizer's view of single tokens, which is looked up once for each."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        tags = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special = set(tags.values())
        self.closing = {i: tags[f"</{tag[1:]}"] for tag, i in tags.items() if f"</{tag[1:]}" in tags}
        self._texts: dict[tuple[int, ...], str] = {}
        # SentencePiece puts a space before a text, so a snippet is tokenised after a line break.
        self._anchor = "" if tokenizer.convert_ids_to_tokens(self.encode("a")) == ["a"] else "\n"
        self._skipped = len(self.encode(self._anchor))

    def encode(self, text: str) -> list[int]:
        # The backend is called directly, because the wrapper changes settings that other threads share.
        found = (self.backend or self.tokenizer).encode(text, add_special_tokens=False)
        return list(getattr(found, "ids", found))

    def continuation(self, text: str) -> list[int]:
        return self.encode(self._anchor + text)[self._skipped :]

    def text(self, *tokens: int) -> str:
        if tokens not in self._texts:
            self._texts[tokens] = self.tokenizer.decode(list(tokens))
        return self._texts[tokens]


class Reference(ABC):
    text: str  # what is searched

    @abstractmethod
    def after(self, place: Place, token: int) -> Place:
        """The place once the answer has gained this token."""

    @abstractmethod
    def guesses(self, place: Place) -> Iterator[Guess]: ...

    def boundary(self, place: Place) -> Hashable:
        """What kind of break in the text the place is at."""
        return None

    def _moved(self, place: Place, piece: str) -> Place:
        """Follow `piece`. After a changed, lost or added passage, search for the end of the answer."""
        tail, agrees = (place.tail + piece)[-TAIL:], self.text.startswith(piece, place.at)
        at, matched = (place.at + len(piece), place.matched + len(piece)) if agrees else (place.at, 0)
        for size, behind, ahead in SEARCHES if matched < SURE else ():
            if size <= matched:
                break
            if size > len(tail) or (size < len(piece) and size < 3):
                continue
            size = max(size, min(len(piece), TAIL))
            if (found := self._nearest(tail[-size:], place.at + len(piece) - size, behind, ahead)) >= 0:
                at, matched = found + size, size
                break
        return Place(at, matched, 0 if matched else place.strayed + 1, tail, 0, False)

    def _nearest(self, wanted: str, start: int, behind: int | None, ahead: int | None) -> int:
        """An answer moves forward, so a match behind `start` must be much nearer than one ahead of it."""
        start = max(0, start)
        later = self.text.find(wanted, start, None if ahead is None else start + ahead + len(wanted))
        first = 0 if behind is None else max(0, start - behind)
        earlier = self.text.rfind(wanted, first, start + len(wanted) - 1)
        return earlier if later < 0 or (earlier >= 0 and 4 * (start - earlier) < later - start) else later


def _confidence(place: Place) -> int:
    return bisect_right((1, 6, SURE), place.matched)


class TokenReference(Reference):
    """A prediction of token ids. Each is spelled as three characters, about the length of a token's text."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens, self.text = tokens, "".join(map(self._spelled, tokens))

    @staticmethod
    def _spelled(token: int) -> str:
        return f"({chr(token + 256)})"

    def after(self, place: Place, token: int) -> Place:
        return self._moved(place, self._spelled(token))

    def guesses(self, place: Place) -> Iterator[Guess]:
        number, strayed = place.at // 3, min(place.strayed, 3)
        if number < len(self.tokens):
            yield ("copy", _confidence(place)), strayed, self.tokens[number]
        if 0 < place.strayed < len(self.tokens) - number:  # those tokens may have replaced as many
            yield ("skip", 0), strayed, self.tokens[number + place.strayed]


class TextReference(Reference):
    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        text = re.sub("[\ufb00-\ufb06]", lambda x: unicodedata.normalize("NFKC", x[0]), text)  # ligatures
        self.source = re.sub("[\r\x02\xad\ufffe\ud800-\udfff]", "", text)
        self.vocabulary, self.text = vocabulary, GAP.sub("", self.source).translate(PLAIN)
        # For each word: where it starts in `text` and in `source`, and the gap before it.
        self._starts, self._origins, self._gaps = [0], [0], [""]
        for gap in GAP.finditer(self.source):
            self._starts.append(self._starts[-1] + gap.start() - self._origins[-1])
            self._origins.append(gap.end())
            self._gaps.append(gap[0])
        self._tokens: dict[str, list[int]] = {}

    def after(self, place: Place, token: int) -> Place:
        written = self.vocabulary.text(*place.partial, token)
        if written.endswith("\ufffd") and len(place.partial) < 3:
            return place._replace(partial=(*place.partial, token))
        piece, space = "".join(written.split()).translate(PLAIN), written[len(written.rstrip()) :]
        if not piece:
            return place._replace(space=place.space + space, partial=())
        if place.in_tag or not self.text.startswith(piece, place.at):
            if token in self.vocabulary.special:
                return place._replace(strayed=1, in_tag=0, after_markup=True, space="", partial=())
            if 0 < place.in_tag < LONGEST_TAG or piece.startswith("<"):
                # A token may close a tag, and open the next one or begin the text.
                _, closes, piece = piece.rpartition(">")
                if not closes or not piece or piece.startswith("<"):
                    in_tag = place.in_tag + 1 if not closes else int(bool(piece))
                    return place._replace(
                        strayed=place.strayed + 1, in_tag=in_tag, after_markup=True, space=""
                    )
        return self._moved(place, piece)._replace(space=space)

    def boundary(self, place: Place) -> str:
        word = bisect_right(self._starts, place.at) - 1
        if place.at >= len(self.text):
            return "paragraph"
        if place.at > self._starts[word] or not (gap := self._gaps[word]).isspace():
            return "none"
        if "\n" not in gap:
            return "space"
        end = self._origins[word] - len(gap)
        *_, before, line = ["", *self.source[max(0, end - 400) : end].split("\n")]
        following = self.source[self._origins[word] : end + 200].partition("\n")[0]
        if gap.count("\n") > 1 or len(line) < SHORT_LINE * max(len(before), len(following)):
            return "paragraph"
        return "sentence" if line.endswith((".", ":")) and not following[:1].islower() else "line"

    def guesses(self, place: Place) -> Iterator[Guess]:
        if place.at >= len(self.text):
            return
        word = bisect_right(self._starts, place.at) - 1
        start, boundary = self._origins[word] + place.at - self._starts[word], self.boundary(place)
        literal, gap = self.source[start : start + SNIPPET], self._gaps[word] * (boundary != "none")
        plain, sure = self._plain(start), _confidence(place)
        if place.in_tag:
            texts = {("close", 0): ">" + plain}
        elif place.after_markup:
            texts = {("begin", sure): plain}
        else:
            texts = {("copy", sure): " " * (bool(gap) and not place.space) + plain}
            # Code and Markdown keep their own whitespace and quotation marks.
            texts["literal", sure] = gap.removeprefix(place.space) + literal
            if place.strayed and word + 1 < len(self._starts):  # the answer may have replaced this word
                texts["skip", 0] = " " + self._plain(self._origins[word + 1])
        details = place.strayed if place.after_markup else (min(place.strayed, 3), boundary)
        found: list[int] = []
        for kind, text in texts.items():
            if text not in self._tokens:
                self._tokens[text] = self.vocabulary.continuation(text)
            for token in self._tokens[text][len(place.partial) :][:1]:
                if token not in found:
                    found.append(token)
                    yield kind, details, token

    def _plain(self, start: int) -> str:
        snippet = self.source[start : start + SNIPPET]
        return GAP.sub(lambda gap: " " * gap[0].isspace(), snippet).translate(PLAIN)
