"""The front ends. They are built on `api`, `io` and `measure`, and never import the engine."""
