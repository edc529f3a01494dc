"""Everything that is known about a machine, as data."""
