# PyramidDrop (arXiv:2410.17247): half of what is left goes after each quarter of the layers but the last.
version: 1
method: pyramiddrop
keep: 0.125
