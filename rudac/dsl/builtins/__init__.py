"""What traced code can call: the `rd` namespace and some of Python's builtins. `table` lists them all."""
