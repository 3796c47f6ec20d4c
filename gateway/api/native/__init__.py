"""The routes that are neither OpenAI's nor Anthropic's: counting, choosing, status."""
