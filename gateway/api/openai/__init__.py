"""OpenAI's chat completions, text completions, embeddings and model list."""
