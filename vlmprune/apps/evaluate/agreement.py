"""The names that the task modules take from `vlmprune.measure.agreement`."""

from vlmprune.measure.agreement import AGREEMENT, LONG_ANSWER_TOKENS, TAG, UNSPACED

__all__ = ["AGREEMENT", "LONG_ANSWER_TOKENS", "TAG", "UNSPACED"]
