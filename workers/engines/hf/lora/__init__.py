"""Applies LoRA adapters to the rows of a step."""
