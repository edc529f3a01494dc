"""Sorting tiles and whole tensors.

An element's order goes in the high half of a 64-bit *word*, and its position in the low half. No two words of a row are
equal, so any way to sort them is stable.
"""
