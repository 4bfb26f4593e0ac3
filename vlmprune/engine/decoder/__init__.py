"""The decoder under a plan. Start at forward.py."""
