"""Unit kernels on Vulkan and CUDA."""
