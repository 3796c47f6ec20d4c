"""Runs a step on the device: its buffers, its forward pass and its sampling."""
