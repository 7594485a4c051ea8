"""Benchmarks. Run them by hand, on an otherwise idle machine."""
