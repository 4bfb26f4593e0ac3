# SparseVLM (arXiv:2410.04417) in the setting that its authors call "192" on LLaVA-1.5-7B.
# It really keeps 206.5 image tokens, averaged over layers.
version: 1
method: sparsevlm
first: 309
second: 204
keep: 113
positions: compact
