"""How a model writes reasoning, text and tool calls: learning that format, and reading it back."""
