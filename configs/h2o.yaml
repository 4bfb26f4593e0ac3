# H2O (arXiv:2306.14048): 20% of the prompt, half of it recent, bounded while decoding.
version: 1
method: h2o
budget: 0.2
recent: 0.5
