"""Devices, arguments, artifacts and the cache. Nothing here needs the compiler."""
