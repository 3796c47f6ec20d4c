"""A load test for any OpenAI-compatible server."""
