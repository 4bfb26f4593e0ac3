"""Methods that bound the keys and values that each layer stores."""
