"""Runs IR in NumPy."""
