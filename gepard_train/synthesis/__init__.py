"""The decode loop and the Python API."""
