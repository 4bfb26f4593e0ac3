# LOOK-M (arXiv:2406.18139): 20% of the prompt, half of it recent, compressed once.
version: 1
method: lookm
budget: 0.2
recent: 0.5
merge: pivotal
decode: grow
