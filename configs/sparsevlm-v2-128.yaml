# SparseVLM+ (arXiv:2410.04417) in the setting that its authors call "128" on LLaVA-1.5-7B.
# It really keeps 144.1 image tokens, averaged over layers.
version: 1
method: sparsevlm
variant: v2
first: 238
second: 108
keep: 60
