"""`python -m benchmarks`: README.md says how each figure is taken."""
