# SparseVLM (arXiv:2410.04417): its authors' "128" on LLaVA-1.5-7B, which is 145.4 tokens averaged over layers.
version: 1
method: sparsevlm
first: 312
second: 117
keep: 39
positions: compact
