"""64-bit integers for a Vulkan device that has none."""
