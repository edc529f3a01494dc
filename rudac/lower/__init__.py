"""From IR to a `.vmfb`: `pipeline` transforms a program, `module` writes it as MLIR, and `iree` compiles that."""
