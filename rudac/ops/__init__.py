"""Library ops. Each is a program in the public language, so `rd.compile` exports it and other programs can call it."""

from rudac.ops._attention import attention

__all__ = ["attention"]
