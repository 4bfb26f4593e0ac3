# H2O (arXiv:2306.14048) with a cache of 20% of the prompt, half of which holds the most recent tokens.
# The cache stays at that size while decoding.
version: 1
method: h2o
budget: 0.2
recent: 0.5
