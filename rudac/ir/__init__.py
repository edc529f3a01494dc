"""Typed SSA with structured control flow: `core` has the data structures, and `ops` defines every op."""
