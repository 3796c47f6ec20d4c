"""Starts real Corral processes and their peers on loopback, for tests and benchmarks alike."""

import atexit
import os
import shutil
import sys
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Where `make test` installs llama.cpp, which Corral finds by the PATH.
os.environ["PATH"] += f"{os.pathsep}{sys.prefix}/llama/bin"
# What these processes store must never reach the user's own database.
os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(prefix="corral-data-")
atexit.register(shutil.rmtree, os.environ["XDG_DATA_HOME"], ignore_errors=True)
