"""Shows that a change leaves the generated MLIR as it was, but for names."""
