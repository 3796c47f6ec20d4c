"""Kernels and layers that make the HF engine quick on a CPU."""
