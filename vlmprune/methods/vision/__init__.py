"""Methods that reduce the image encoder's work."""
