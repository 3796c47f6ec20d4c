"""Starts real Corral processes and their peers on loopback, for tests and benchmarks alike."""

import atexit
import os
import shutil
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# What these processes store must never reach the user's own database.
os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(prefix="corral-data-")
atexit.register(shutil.rmtree, os.environ["XDG_DATA_HOME"], ignore_errors=True)
