"""A program's operations on whole tensors. Each is traced as launches of kernels that are written in the language.

The rest of the front end enters here at two places: `launches`, which is the tracer's `TensorOps`, and `methods`.
"""
