"""Our own batching engine over stock transformers models."""
