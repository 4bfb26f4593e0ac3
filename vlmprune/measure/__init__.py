"""Running a plan on a request and measuring it, for every command. Start at runner.py."""
