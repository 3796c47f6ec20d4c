"""The arena: two hidden models answer, a person votes, and the votes rate the models."""
