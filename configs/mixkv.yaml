# MixKV (arXiv:2510.20707) on top of SnapKV's scores. The prompt is compressed once, to 128 entries.
version: 1
method: mixkv
budget: 128
decode: grow
