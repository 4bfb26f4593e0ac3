# StreamingLLM (arXiv:2309.17453) keeps the first 4 tokens (the attention sinks) and the newest ones.
# Each token's position is its place in the cache.
version: 1
method: window
budget: 1024
sinks: 4
positions: compact
