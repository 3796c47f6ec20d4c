"""Chooses the next token from logits, on any engine: grammars, penalties and seeds."""
