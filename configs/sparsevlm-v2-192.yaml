# SparseVLM+ (arXiv:2410.04417): its authors' "192" on LLaVA-1.5-7B, which is 206.8 tokens averaged over layers.
version: 1
method: sparsevlm
variant: v2
first: 300
second: 200
keep: 118
