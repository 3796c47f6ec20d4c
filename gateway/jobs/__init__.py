"""Work that runs with no client attached, and outlives its gateway: batches and responses."""
