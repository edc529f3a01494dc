"""The state of a trace in progress, and the guards on what it has read from Python."""
