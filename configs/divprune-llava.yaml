# DivPrune (arXiv:2503.02175) on LLaVA-1.5.
# The kept tokens get consecutive positions, as in its authors' code.
version: 1
method: divprune
keep: 128
positions: compact
