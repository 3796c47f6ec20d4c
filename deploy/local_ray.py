"""Starts and stops a Ray on this machine, for a user who has none. It contacts nothing outside."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from corral.errors import SetupError
from corral.runtime.server import free_port

HOME_VARIABLE = "CORRAL_USER_HOME"
_OFFLINE_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, a head still reports that they are off, unless it has no address for it.
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only.
}


class _Record(msgspec.Struct):
    """What the state file says of the local Ray's head process."""

    version: Literal[1]
    address: str
    pid: int
    started: float
    folder: str


def running_address() -> str | None:
    """Return the address of the local Ray, or None if it is not running."""
    return record.address if (record := _read()) and _head(record) else None


def client_environment(address: str) -> dict[str, str]:
    """Return the variables to set before importing Ray, to connect to this address."""
    if (record := _read()) and record.address == address:
        return _access_environment(Path(record.folder))
    return _OFFLINE_ENV if address.startswith(("127.", "localhost:")) else {}


def private_environment(home: Path) -> dict[str, str]:
    """Prepare `home` for a head that contacts nothing, and return the head's variables.

    Even with statistics off, a head asks cloud metadata addresses if its home has no
    `ray_bootstrap_config.yaml`.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / "token").write_text(secrets.token_hex(32))
    return {**_access_environment(home), "HOME": str(home), HOME_VARIABLE: str(Path.home())}


def start() -> str:
    """Start a Ray head in the background, and return its address once it is up."""
    # Short, because Ray keeps sockets in it, whose paths have a limit.
    folder = Path(tempfile.mkdtemp(prefix="corral-", dir="/tmp"))
    port = free_port()
    command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"),
        *("--node-ip-address=127.0.0.1", f"--port={port}", f"--temp-dir={folder}"),
        *("--include-dashboard=false", "--disable-usage-stats"),
        *("--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"),
    ]
    log = folder / "head.log"
    with log.open("wb") as output:
        head = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=os.environ | private_environment(folder) | {"PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
    record = _Record(
        1, f"127.0.0.1:{port}", head.pid, psutil.Process(head.pid).create_time(), str(folder)
    )
    _record_file().parent.mkdir(parents=True, exist_ok=True)
    _record_file().write_bytes(msgspec.json.encode(record))
    deadline = time.monotonic() + 180
    while "Ray runtime started" not in log.read_text(errors="replace"):
        if head.poll() is not None or time.monotonic() > deadline:
            head.terminate()
            raise SetupError(f"The local Ray did not start. Its log is {log}.")
        time.sleep(0.2)
    return record.address


def stop() -> None:
    """Stop the local Ray's own processes. `ray stop` would end every Ray on the machine."""
    if not (record := _read()):
        return
    if head := _head(record):
        family = [head, *head.children(recursive=True)]
        head.terminate()
        psutil.wait_procs([head], timeout=10)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=3)
    shutil.rmtree(record.folder, ignore_errors=True)
    _record_file().unlink()


def _access_environment(folder: Path) -> dict[str, str]:
    return {**_OFFLINE_ENV, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(folder / "token")}


def _record_file() -> Path:
    return (
        Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "corral/ray.json"
    )


def _read() -> _Record | None:
    try:
        return msgspec.json.decode(_record_file().read_bytes(), type=_Record)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise SetupError(
            f"Cannot read {_record_file()}: {error}. If no local Ray runs, delete it."
        ) from error


def _head(record: _Record) -> psutil.Process | None:
    """Return the head process, or None if it has ended or its id has passed to another."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(record.pid)
        if (
            abs(process.create_time() - record.started) < 2
            and process.status() != psutil.STATUS_ZOMBIE
        ):
            return process
    return None
