# PyramidDrop (arXiv:2410.17247) on LLaVA-1.5.
# The kept tokens get consecutive positions, as in its authors' code.
version: 1
method: pyramiddrop
keep: 0.125
positions: compact
