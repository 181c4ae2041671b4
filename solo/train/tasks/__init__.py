"""The kinds of training. `solo/config/tasks.py` has their table."""
