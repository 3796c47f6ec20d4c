"""The secret that controllers, workers and gateways show each other."""

import os

TOKEN_VARIABLE = "CORRAL_CLUSTER_TOKEN"


def cluster_headers(token: str | None = None) -> dict[str, str]:
    """Return the headers that carry a token, by default the variable's, or none without one."""
    token = token or os.environ.get(TOKEN_VARIABLE)
    return {"authorization": f"Bearer {token}"} if token else {}
