"""Times eagerflow beside its peers: `python -m benchmarks --help`."""
