"""Turning an answer's tokens into text as they arrive, with its reasoning apart and its stop strings cut."""

from collections.abc import Sequence

from vlmprune.io.answers import Decoder

BROKEN = "\ufffd"  # what decoding gives for the first bytes of a character
MOST_BROKEN_TOKENS = 32  # after so many that end within a character, the bytes are taken to be invalid


class TextStream:
    """Text is held back while it may be the start of a marker or a stop string, or the answer's last space.

    So the pieces of a stream join to exactly the text of a whole response.
    """

    def __init__(
        self, decoder: Decoder, prompt: Sequence[int] | None, stops: Sequence[str], keeps_stop: bool
    ) -> None:
        """With no `prompt`, which may have opened the reasoning, the answer is taken to have none."""
        self.decoder, self.stops, self.keeps_stop = decoder, stops, keeps_stop
        self.has_stopped = False
        self._stage = "start" if prompt is not None and decoder.markers else "content"
        self._is_opened = prompt is not None and decoder.opens_reasoning(prompt)
        self._known: list[
            int
        ] = []  # the last tokens that gave text, as a token's text depends on those before
        self._new: list[int] = []
        self._held, self._is_first = "", True

    @property
    def is_reasoning(self) -> bool:
        return self._stage == "reasoning"

    def add(self, token: int | None, is_last: bool) -> tuple[str, str]:
        """The reasoning and the content that can be sent now."""
        self._held += self._decoded(token, is_last)
        reasoning = ""
        if self._stage == "start":
            opening, text = self.decoder.markers[0], self._held.lstrip()
            if text.startswith(opening):
                self._stage, self._held = "reasoning", text.removeprefix(opening)
            elif is_last or not opening.startswith(text):
                self._stage = "reasoning" if self._is_opened else "content"
        if self._stage == "reasoning":
            reasoning, closing = self._until(self.decoder.markers[1:], is_last)
            if closing:
                reasoning, self._stage, self._is_first = reasoning.rstrip(), "content", True
        if self._stage != "content":
            return reasoning, ""
        content, stop = self._until(self.stops, is_last)
        self.has_stopped = bool(stop)
        return reasoning, content + stop * self.keeps_stop

    def _decoded(self, token: int | None, is_last: bool) -> str:
        if token is not None and token not in self.decoder.hidden:
            self._new.append(token)
        before, after = (self.decoder.spelled(x) for x in (self._known, self._known + self._new))
        if not self._new or (after.endswith(BROKEN) and len(self._new) < MOST_BROKEN_TOKENS and not is_last):
            return ""
        self._known, self._new = self._new, []
        return after[len(before) :]

    def _until(self, ends: Sequence[str], is_last: bool) -> tuple[str, str]:
        """The held text that is sure to come before the first of the `ends`, and that one if it has come."""
        text = self._held.lstrip() if self._is_first else self._held
        if found := [(text.index(end), len(end), end) for end in ends if end in text]:
            start, length, end = min(found)
            self._held = text[start + length :]
            return text[:start], end
        first = max(0, len(text) - max(map(len, ends), default=0))
        starts = (i for i in range(first, len(text)) if any(end.startswith(text[i:]) for end in ends))
        sure = text[: len(text) if is_last else next(starts, len(text))].rstrip()
        self._held, self._is_first = text[len(sure) :], self._is_first and not sure
        return sure, ""
