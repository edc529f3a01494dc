"""The CPU back end: `passes` schedule a kernel, and `tile` or `unit` emits it as vector code."""
