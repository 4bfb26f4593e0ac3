# DivPrune (arXiv:2503.02175) on LLaVA-1.5, with the survivors renumbered as its authors do.
version: 1
method: divprune
keep: 128
positions: compact
