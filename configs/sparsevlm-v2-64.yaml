# SparseVLM+ (arXiv:2410.04417) in the setting that its authors call "64" on LLaVA-1.5-7B.
# It really keeps 81.8 image tokens, averaged over layers.
version: 1
method: sparsevlm
variant: v2
first: 66
second: 34
keep: 20
