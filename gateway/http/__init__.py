"""HTTP itself, whatever the dialect: middleware, routing, bodies, replies and streams."""
