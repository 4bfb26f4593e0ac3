"""`vlmprune eval`: methods by budgets by tasks, beside the unpruned model and the controls."""
