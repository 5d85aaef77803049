"""dotfuse beside its peers, in one run, with every output checked: `python -m benchmarks`."""
