"""Answering requests, storing the answers, and comparing a plan with the stock (unpruned) model.

Each of these modules builds on those before it:

- runner.py runs one request, with or without a plan, and times it.
- store.py keeps answers on disk, so that a run can resume.
- measurer.py answers a conversation unless its answer is stored, and records what the answer cost.
- comparison.py runs a plan and stock on many items, and judges them with agreement.py and statistics.py.
"""
