"""The names that the task modules take from `vlmprune.measure.responder`."""

from vlmprune.measure.responder import UNLESS_MARKUP, ModelResponder

__all__ = ["UNLESS_MARKUP", "ModelResponder"]
