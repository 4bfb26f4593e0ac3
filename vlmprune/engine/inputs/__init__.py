"""Reading the arguments of a request: its prompt, padding, images and turns."""
