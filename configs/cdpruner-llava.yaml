# CDPruner (arXiv:2506.10967) on LLaVA-1.5, with the survivors renumbered as its authors do.
version: 1
method: cdpruner
keep: 128
positions: compact
