"""From logits to the next token, on any engine: grammars, penalties and seeds."""
