"""The front end: it walks a function's syntax tree with abstract values, and emits IR.

Each layer imports only those before it: `state`, `values`, `declare`, `tracer`, `builtins`, `entry`.
"""
