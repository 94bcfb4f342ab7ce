"""fxcast against its fastest peers: `python -m benchmarks --help`, from the repository's root."""
