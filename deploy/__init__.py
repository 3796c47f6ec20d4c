"""Corral on Ray. Serve places, restarts, scales and updates the processes; it carries no tokens."""
