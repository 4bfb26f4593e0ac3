# PixelPrune (arXiv:2604.00886) with its default: only blocks that repeat exactly are dropped.
version: 1
method: pixelprune
tolerance: 0.0
