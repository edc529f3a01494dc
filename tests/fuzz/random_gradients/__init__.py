"""Seeded random programs in f64, whose `rd.vjp` is compared with torch's autograd.

`python -m tests.fuzz.random_gradients --help` describes the long run.
"""
