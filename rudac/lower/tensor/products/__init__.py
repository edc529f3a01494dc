"""Kernels for `tensor_matmul`. `schedules` picks among them by the sizes, when the program runs."""
