"""Runs the workers of `corral serve` on this machine: placing, starting and replacing them."""
