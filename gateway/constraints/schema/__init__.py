"""Rewrites a JSON Schema for llguidance, and checks values against what that leaves out."""
