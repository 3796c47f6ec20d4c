"""Corral serves language models from a fleet of workers behind one OpenAI-compatible address."""

__version__ = "0.2.0"
