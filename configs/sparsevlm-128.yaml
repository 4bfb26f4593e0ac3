# SparseVLM (arXiv:2410.04417) in the setting that its authors call "128" on LLaVA-1.5-7B.
# It really keeps 145.4 image tokens, averaged over layers.
version: 1
method: sparsevlm
first: 312
second: 117
keep: 39
positions: compact
