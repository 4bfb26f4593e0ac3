"""Serving a pruned model: a plug-in for vLLM, and transformers' own server."""
