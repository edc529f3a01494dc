"""A program's operations on whole tensors. Each checks shapes, allocates its result and emits tensor ops.

The rest of the front end enters here at two places: `emit`, which is the tracer's `TensorOps`, and `methods`.
"""
