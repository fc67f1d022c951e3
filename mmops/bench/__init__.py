"""Benchmarks of each op beside its peers. `mmops bench` runs them."""
