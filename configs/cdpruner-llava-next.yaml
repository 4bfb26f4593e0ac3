# CDPruner (arXiv:2506.10967) on LLaVA-NeXT as its authors choose: 128 in each tile, renumbered.
version: 1
method: cdpruner
keep: 128
per: tile
positions: compact
