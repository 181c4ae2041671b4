"""Reading annotations of boxes and polygons. `attach.py` has the steps, and a format has a file."""
