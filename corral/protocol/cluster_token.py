"""The secret that controllers, workers and gateways show each other."""

import os

TOKEN_VARIABLE = "CORRAL_CLUSTER_TOKEN"


def cluster_headers() -> dict[str, str]:
    """Return the headers that carry the token, or none if it is not set."""
    token = os.environ.get(TOKEN_VARIABLE)
    return {"authorization": f"Bearer {token}"} if token else {}
