# MMTok (arXiv:2508.18264) on LLaVA-1.5, with the survivors renumbered as its authors do.
version: 1
method: mmtok
keep: 128
positions: compact
