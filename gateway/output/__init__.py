"""From token ids to events: text, stops, reasoning and tool calls."""
