# PyramidDrop (arXiv:2410.17247) on LLaVA-1.5, with the survivors renumbered as its authors do.
version: 1
method: pyramiddrop
keep: 0.125
positions: compact
