"""Attention under a plan: masks, rotary positions, and the scores that methods read."""
