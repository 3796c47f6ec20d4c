"""A model without its weights: its files, tokenizer, templates and reply formats."""
