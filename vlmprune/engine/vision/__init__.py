"""The image encoder under a plan."""
