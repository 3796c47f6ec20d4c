"""Writes the grammar of arguments that are not spelt as JSON, from the tool's rewritten schema.

It may allow more than the schema does, so such arguments are always checked once they are whole.
"""
