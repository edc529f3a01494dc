"""Transforms of freshly traced IR: differentiation, lifting scalar code to tiles, and settling weak floats' widths."""
