"""Tasks: lmms-eval's own, users' files, and generated ones."""
