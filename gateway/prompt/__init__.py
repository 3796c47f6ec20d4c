"""Turns a conversation into the token ids of its prompt."""
