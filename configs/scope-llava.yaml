# SCOPE (arXiv:2510.24214) on LLaVA-1.5, with the survivors renumbered as its authors do.
version: 1
method: scope
keep: 128
features: encoder
positions: compact
