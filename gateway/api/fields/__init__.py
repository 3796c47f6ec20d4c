"""The request fields that several dialects share."""
