"""A writer of source text for each kind of random kernel."""
