"""The larger blocks of a config. `solo/config/schema.py` puts them together."""
