"""Random training programs: a small model, how it is parallelised, and a few steps."""
