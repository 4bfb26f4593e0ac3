"""The KV cache: its layers and their slots, and the evictor that holds them to a budget."""
