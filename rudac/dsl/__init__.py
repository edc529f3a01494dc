"""The front end: decorators, types, builtins, and the translation of Python source to IR."""
