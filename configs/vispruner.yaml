# VisPruner (arXiv:2412.01818), as its authors run it on LLaVA-1.5.
version: 1
method: vispruner
keep: 128
important: 0.5
positions: compact
