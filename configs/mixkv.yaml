# MixKV (arXiv:2510.20707) over SnapKV: 128 entries, compressed once.
version: 1
method: mixkv
budget: 128
decode: grow
