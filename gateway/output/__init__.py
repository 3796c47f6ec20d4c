"""Turns token ids into an answer's events: text, stops, reasoning and tool calls."""
