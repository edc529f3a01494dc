"""A driver finds the devices of one kind, and runs compiled code on them.

To add one, subclass `interface.Driver`, or `gpu.GpuDriver` for a GPU that IREE can open, and list it in `registry`.
"""
