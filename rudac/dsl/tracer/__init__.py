"""The walk over a function's syntax tree, which inlines calls and turns control flow into regions."""
