"""The gateway owns all text: it turns requests into token ids, and token ids into answers."""
