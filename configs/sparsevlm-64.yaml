# SparseVLM (arXiv:2410.04417): its authors' "64" on LLaVA-1.5-7B, which is 82.2 tokens averaged over layers.
version: 1
method: sparsevlm
first: 82
second: 32
keep: 18
positions: compact
