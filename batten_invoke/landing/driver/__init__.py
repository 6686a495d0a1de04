"""The one process that lands for a host and a trunk. lifecycle.py connects its classes."""
