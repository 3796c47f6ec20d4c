"""The engines, which run a model for a worker behind one interface."""
