"""Processes: how many a run has, and how they start and end."""
