"""Recording what a module's `forward` does.

The `tracer` runs it on `stand_ins`, which have sizes but no elements. `rules` and `views` translate torch's calls, and
`caches` the uses of a cache. The `recorder` writes them down. At any other call the trace is given up.
"""
