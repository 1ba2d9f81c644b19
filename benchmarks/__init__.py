"""Speed benchmarks: `compare` runs us beside the peers, and `scaling` runs us alone."""
