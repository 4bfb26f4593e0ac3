"""Guessing the next tokens of an answer, and judging how many guesses a decoder pass should check."""
