"""Starts real Corral processes and their peers on loopback, for tests and benchmarks alike."""
