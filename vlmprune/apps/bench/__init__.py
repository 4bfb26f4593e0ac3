"""Speed and memory against the stock model."""
