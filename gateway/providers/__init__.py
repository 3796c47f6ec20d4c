"""Calls hosted, OpenAI-compatible APIs: from a conversation to their JSON, and back to deltas."""
