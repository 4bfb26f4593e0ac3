# MMTok (arXiv:2508.18264) on LLaVA-1.5.
# The kept tokens get consecutive positions, as in its authors' code.
version: 1
method: mmtok
keep: 128
positions: compact
