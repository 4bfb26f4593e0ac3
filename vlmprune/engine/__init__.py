"""Carries out a plan on a stock model: the removing, the masks, the positions and the counting."""
