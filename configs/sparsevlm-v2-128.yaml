# SparseVLM+ (arXiv:2410.04417): its authors' "128" on LLaVA-1.5-7B, which is 144.1 tokens averaged over layers.
version: 1
method: sparsevlm
variant: v2
first: 238
second: 108
keep: 60
