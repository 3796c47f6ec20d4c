"""Helpers that only tests use. Those that benchmarks use too are in `harness`."""
