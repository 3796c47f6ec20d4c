"""Who sends a request: keys, permissions, quotas and billing."""
