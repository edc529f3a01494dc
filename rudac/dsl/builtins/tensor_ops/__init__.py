"""A program's operations on whole tensors."""
