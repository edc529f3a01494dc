"""Tracing a kernel or a program once, as a function of the IR, however often a program calls it."""
