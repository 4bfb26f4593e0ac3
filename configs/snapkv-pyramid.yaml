# SnapKV with more of the budget in early layers, after PyramidKV (arXiv:2406.02069).
version: 1
method: snapkv
budget: 0.2
schedule: pyramid
decode: grow
