"""Checks that a user can run on any model."""

from vlmprune.apps.check.checks import Outcome, run_checks

__all__ = ["Outcome", "run_checks"]
