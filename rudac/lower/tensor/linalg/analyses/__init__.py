"""What the export has to know about sizes, views and buffers. Nothing here writes MLIR."""
