# SCOPE (arXiv:2510.24214) on LLaVA-1.5.
# The kept tokens get consecutive positions, as in its authors' code.
version: 1
method: scope
keep: 128
features: encoder
positions: compact
