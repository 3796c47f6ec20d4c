"""Recordings: decoding them in helper processes, and turning their windows into ids and text."""
