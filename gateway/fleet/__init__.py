"""The workers as a gateway sees them: pools, links, routing, dispatch and resume."""
