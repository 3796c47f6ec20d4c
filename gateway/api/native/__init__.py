"""The routes of neither OpenAI nor Anthropic: counting, choosing, reranking, usage and status."""
