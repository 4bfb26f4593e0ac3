"""Images of what a method does."""
