"""The routes, in one folder for each dialect. Each turns its own JSON into a typed request."""
