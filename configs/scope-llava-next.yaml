# SCOPE (arXiv:2510.24214) on LLaVA-NeXT as its authors choose: 128 in each tile, renumbered.
version: 1
method: scope
keep: 128
per: tile
features: encoder
positions: compact
