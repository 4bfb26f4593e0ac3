# SparseVLM (arXiv:2410.04417) in the setting that its authors call "64" on LLaVA-1.5-7B.
# It really keeps 82.2 image tokens, averaged over layers.
version: 1
method: sparsevlm
first: 82
second: 32
keep: 18
positions: compact
