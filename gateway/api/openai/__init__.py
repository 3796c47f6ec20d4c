"""OpenAI's chat completions, text completions, embeddings, models, files and batches."""
