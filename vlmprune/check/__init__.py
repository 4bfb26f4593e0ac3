"""Checks that a user can run on any model."""

from vlmprune.check.checks import run_checks

__all__ = ["run_checks"]
