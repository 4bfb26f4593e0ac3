"""Attaching to a transformers model, and reading the arguments that it is called with."""
