# SparseVLM+ (arXiv:2410.04417) in the setting that its authors call "192" on LLaVA-1.5-7B.
# It really keeps 206.8 image tokens, averaged over layers.
version: 1
method: sparsevlm
variant: v2
first: 300
second: 200
keep: 118
