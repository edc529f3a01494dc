"""Tools for working on rudac. They are not installed with it."""
