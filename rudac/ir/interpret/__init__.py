"""Runs IR on NumPy arrays. It is the oracle for every back end, and shares no code with them."""
