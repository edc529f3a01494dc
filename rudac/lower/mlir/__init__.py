"""Writing MLIR for any target: its syntax, a builder for functions, and the lowering of scalar ops."""
