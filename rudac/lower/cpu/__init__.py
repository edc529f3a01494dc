"""Tile kernels as vector loops on a CPU."""
