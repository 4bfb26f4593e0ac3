"""Deciding where an answer stops: at an end token, in a loop, or at its token limit."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from vlmprune.io.answers import Answer, Decoder
from vlmprune.io.chat import context_length

# An answer is looping when one passage has repeated this many times, and has filled this many tokens.
LOOP_REPEATS, LOOP_TOKENS = 4, 400
TABLE_ROWS = 100  # the repeats that a table's row needs instead, since a real page can hold dozens
LONGEST_PERIOD = 1024
CHECK_INTERVAL = 16  # tokens between two searches for a loop
# In DocTags, HTML, Markdown, LaTeX, CSV and JSON.
ROW_END = re.compile(r"<nl>|</tr>|\|\s*\n|\\\\|[\t,;].*[\t,;][^\s]*\n|[}\]],\s*[{\[]")
MOST_SYMBOLS_IN_A_ROW = 8  # a passage that keeps reusing so few tokens is a row of equal cells


def is_looping(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> bool:
    """Whether the `tokens` end in more exact repeats of one passage than a real page would hold."""
    if len(tokens) < LOOP_TOKENS:
        return False
    backwards = np.array(tokens)[::-1]
    for period in map(int, np.flatnonzero(backwards[1 : LONGEST_PERIOD + 1] == backwards[0]) + 1):
        differs = np.append(backwards[period:] != backwards[:-period], True)
        span = int(differs.argmax()) + period
        if span >= max(LOOP_TOKENS, LOOP_REPEATS * period):
            passage = tokens[-period:]
            has_equal_cells = len(set(passage)) <= min(MOST_SYMBOLS_IN_A_ROW, period // 2)
            is_row = has_equal_cells or ROW_END.search(decode([*passage, *passage])) is not None
            return span >= TABLE_ROWS * period or not is_row
    return False


class Stopping:
    """The stopping criterion of one `generate` call, which remembers why each row stopped."""

    def __init__(
        self, decoder: Decoder, config: Any, inputs: Any, max_new_tokens: int | None, stops_loops: bool = True
    ) -> None:
        """With no `max_new_tokens`, each row may fill the rest of the model's context."""
        self.decoder, self.stops_loops = decoder, stops_loops
        self._width = inputs["input_ids"].shape[1]
        room = context_length(config.text_config) - inputs["attention_mask"].sum(dim=1)
        self._limits: list[int] = [max_new_tokens or max(1, tokens) for tokens in room.tolist()]
        self.stopped: dict[int, tuple[int, str]] = {}  # by row: the answer's length, and its flag

    def settings(self) -> dict[str, Any]:
        """The arguments for `generate`."""
        ends = {"eos_token_id": self.decoder.ends} if self.decoder.ends else {}
        return {"max_new_tokens": max(self._limits), "stopping_criteria": [self], **ends}

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        if len(input_ids) != len(self._limits):  # the candidates of a beam search change places at each step
            return input_ids.new_zeros(len(input_ids)).bool()
        length = input_ids.shape[1] - self._width
        for row, limit in enumerate(self._limits):
            if row in self.stopped:
                continue
            is_due = self.stops_loops and length % CHECK_INTERVAL == 0
            if is_due and is_looping(input_ids[row, self._width :].tolist(), self.decoder.processor.decode):
                self.stopped[row] = length, "loop"
            elif length >= limit:
                self.stopped[row] = length, "truncated"
        return input_ids.new_tensor([row in self.stopped for row in range(len(self._limits))]).bool()

    @property
    def has_cut(self) -> bool:
        return bool(self.stopped)

    def answers(self, sequences: Tensor) -> list[Answer]:
        """One for each row of what `generate` returned."""
        found = []
        for row, ids in enumerate(sequences.tolist()):
            length, flag = self.stopped.get(row, (len(ids), "truncated"))
            prompt, tokens = ids[: self._width], ids[self._width :][:length]
            tokens = tokens[: self.decoder.length(tokens)]  # the padding of a finished row is no loop
            reasoning, text = self.decoder.split(tokens, prompt)
            flags = (flag,) if self.decoder.was_cut(tokens) else ()
            found.append(Answer(text, reasoning, tuple(tokens), flags))
        return found
