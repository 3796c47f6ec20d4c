"""Reads a gateway's `/status`, which may be that of an older release."""

from typing import Any


def takes_requests(model: dict[str, Any]) -> bool:
    """Return whether a model has a ready worker, or gets one when a request comes."""
    return bool(model["workers"] or model.get("on_demand"))
