# SnapKV (arXiv:2404.14469) compresses the prompt once, and keeps the entries that its last 32 tokens attend to.
version: 1
method: snapkv
budget: 1024
window: 32
kernel: 5
pooling: avg
decode: grow
