"""`vlmprune serve`: transformers' OpenAI-style server, on one model under one plan."""
