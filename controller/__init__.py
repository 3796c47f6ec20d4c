"""The controller tracks which workers serve which models. It is off the request path."""
