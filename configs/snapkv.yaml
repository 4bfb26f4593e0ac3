# SnapKV (arXiv:2404.14469): the last 32 tokens choose, and the prompt is compressed once.
version: 1
method: snapkv
budget: 1024
window: 32
kernel: 5
pooling: avg
decode: grow
