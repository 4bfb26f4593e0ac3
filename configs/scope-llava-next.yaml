# SCOPE (arXiv:2510.24214) as its authors run it on LLaVA-NeXT.
# It keeps 128 tokens in each tile, and gives them consecutive positions.
version: 1
method: scope
keep: 128
per: tile
features: encoder
positions: compact
