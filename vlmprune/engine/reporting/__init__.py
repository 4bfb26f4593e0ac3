"""The counts and notes of a report."""
