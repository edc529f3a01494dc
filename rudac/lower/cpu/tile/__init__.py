"""Tile kernels on the CPU, as loop nests over vectors."""
