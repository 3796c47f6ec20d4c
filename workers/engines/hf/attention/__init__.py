"""Attention over the paged KV cache: one interface, and a backend for each kind of device."""
