"""What benchmarks of calls need besides rudac."""
