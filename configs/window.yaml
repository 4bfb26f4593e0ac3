# StreamingLLM (arXiv:2309.17453): 4 sinks and the newest tokens, numbered by their place in the cache.
version: 1
method: window
budget: 1024
sinks: 4
positions: compact
