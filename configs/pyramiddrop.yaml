# PyramidDrop (arXiv:2410.17247) drops half of the remaining image tokens after each of the first three
# quarters of the layers.
version: 1
method: pyramiddrop
keep: 0.125
