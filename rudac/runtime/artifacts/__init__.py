"""Compiled code in files: artifacts that a user saves and loads, and the disk cache."""
