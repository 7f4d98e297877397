"""Plumbing that knows nothing of attention: arguments, limits, devices, dtypes and files."""
