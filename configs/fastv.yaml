# FastV (arXiv:2403.06764) with its usual setting, which drops half of the image tokens before layer 3.
version: 1
method: fastv
k: 3
keep: 0.5
