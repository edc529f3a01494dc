"""The export of a program as linalg on tensors, for stock `iree-compile`. `module.py` is the way in.

The IR writes through strided views of flat buffers, and linalg has immutable tensors with axes. So each buffer becomes
a tensor that every write replaces, and each view becomes a slice of that tensor wherever `analyses` can prove it one.
"""
