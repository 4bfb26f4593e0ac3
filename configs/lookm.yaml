# LOOK-M (arXiv:2406.18139) with a cache of 20% of the prompt, half of which holds the most recent tokens.
# The prompt is compressed once, and the cache then grows with the answer.
version: 1
method: lookm
budget: 0.2
recent: 0.5
merge: pivotal
decode: grow
