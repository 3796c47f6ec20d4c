"""Turns the files in a conversation into text, in helper processes."""
