"""The passes that schedule a kernel for the CPU."""
