"""From what a request demands of its answer to one grammar for llguidance."""
