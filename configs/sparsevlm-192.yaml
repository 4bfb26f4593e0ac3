# SparseVLM (arXiv:2410.04417): its authors' "192" on LLaVA-1.5-7B, which is 206.5 tokens averaged over layers.
version: 1
method: sparsevlm
first: 309
second: 204
keep: 113
positions: compact
