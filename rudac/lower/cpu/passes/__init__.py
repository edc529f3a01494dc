"""Passes that prepare kernels for a CPU."""
