"""Compiles a request's constraints on its answer into one grammar for llguidance."""
