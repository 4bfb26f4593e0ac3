"""Speed and memory against the stock model, on a random-weight LLaVA."""
