"""The kernels of groups that map, reduce and scan. Each is written once, and sets its schedule as it runs."""
