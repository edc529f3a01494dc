"""Everything that is known about a machine, as data. The rest of rudac asks a `Machine`, and keeps no such tables."""
