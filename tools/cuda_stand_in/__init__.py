"""A stand-in for NVIDIA's driver library, which runs PTX on the CPU. docs/cuda.md says what it checks.

driver/                      the driver API: cards, contexts, streams, events, graphs, memory and modules
ptx/                         an interpreter that runs a kernel a warp at a time, so that loading one costs no compile
building, control            making the library, and what tests do with it
suite                        the tests that run on it
torch_cuda, foreign_arrays   arrays on it that pass for torch's, CuPy's and JAX's
"""
