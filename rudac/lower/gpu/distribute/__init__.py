"""Turns each tile kernel into a unit kernel, for a GPU. `docs/architecture.md` gives the outline."""
