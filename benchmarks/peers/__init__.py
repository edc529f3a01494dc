"""The libraries that rudac is timed beside."""
