"""Finding the fastest plan that keeps the answers to a user's own questions."""
