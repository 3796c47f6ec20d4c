"""Corral serves language models from a fleet of workers behind one OpenAI-compatible address."""

import os

__version__ = "0.2.0"

# The library reads this when it is imported, also in Ray's replicas, which run no command of ours.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
