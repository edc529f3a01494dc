"""Questions that the tracer asks of a function's syntax alone."""
