# SparseVLM+ (arXiv:2410.04417): its authors' "64" on LLaVA-1.5-7B, which is 81.8 tokens averaged over layers.
version: 1
method: sparsevlm
variant: v2
first: 66
second: 34
keep: 20
