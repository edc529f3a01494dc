"""Takes the GPU tests and benchmarks, compiled, to a machine that has a GPU and no compiler."""
