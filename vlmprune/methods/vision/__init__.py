"""Methods that spare the image encoder work."""
