"""Writing MLIR: instructions, arithmetic and maths functions."""
