"""Accuracy sweeps, and the model and the tasks that we give to lmms-eval."""
