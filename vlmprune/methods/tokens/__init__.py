"""Methods that drop image tokens before a decoder layer."""
