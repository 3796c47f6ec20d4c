"""Encodes images, and puts them into a step."""
