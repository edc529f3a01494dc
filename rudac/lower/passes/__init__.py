"""Passes from IR to IR. Each changes a program in place."""
