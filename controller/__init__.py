"""The controller knows who serves what. It is off the request path."""
