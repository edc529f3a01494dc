"""Callable kernels and programs: specialise, compile, cache, launch."""
