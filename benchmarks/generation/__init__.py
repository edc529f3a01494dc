"""Whole language models beside llama.cpp."""
