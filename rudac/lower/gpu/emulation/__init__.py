"""What not every Vulkan device can do, or do exactly, built from 32-bit integer arithmetic."""
