"""The recipes of the manual, and sorting, beside torch and Numba."""
