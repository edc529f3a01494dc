"""Typed SSA with structured control flow: ops, verifier, text form and interpreter."""
