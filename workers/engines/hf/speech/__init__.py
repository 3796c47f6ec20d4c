"""Runs Whisper models on windows of recordings, in continuous batches."""
