"""Guessing what a collection means, once, from whole folders and columns.

`description.py` has the result. The readers in `sources/` only follow it.
"""
