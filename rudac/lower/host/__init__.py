"""A module's host code, which IREE's virtual machine runs."""
