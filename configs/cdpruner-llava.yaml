# CDPruner (arXiv:2506.10967) on LLaVA-1.5.
# The kept tokens get consecutive positions, as in its authors' code.
version: 1
method: cdpruner
keep: 128
positions: compact
