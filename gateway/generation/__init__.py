"""The typed request, and running it. Nothing here knows HTTP."""
