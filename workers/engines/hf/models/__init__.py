"""Loads a model, and finds the fastest layers that compute it exactly."""
