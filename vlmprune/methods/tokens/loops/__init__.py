"""The three greedy loops, each in three forms: `host` in NumPy, `batched` in torch, and `fused` in Triton."""
