"""`make gpu`: the CUDA tests and the benchmark at true size, from a checkout with nothing installed."""
