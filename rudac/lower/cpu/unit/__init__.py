"""Unit kernels on the CPU, with the units of a plane as the lanes of a vector."""
