"""What numbers, tiles, tensors and structs are while tracing, and the IR that operations on them emit."""
