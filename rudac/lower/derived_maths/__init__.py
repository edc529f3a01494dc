"""Writes the maths functions that no back end has in terms of those that all have.

It is a pass on the IR, so one formula serves kernels, host code and linalg. None uses `fma`, which the host lacks.
"""
