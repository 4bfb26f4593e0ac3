# CDPruner (arXiv:2506.10967) as its authors run it on LLaVA-NeXT.
# It keeps 128 tokens in each tile, and gives them consecutive positions.
version: 1
method: cdpruner
keep: 128
per: tile
positions: compact
