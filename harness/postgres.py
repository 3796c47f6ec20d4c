"""A real PostgreSQL on loopback, which can be stopped and started again."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from harness.processes import Process, call, free_port
from harness.programs import program

# Debian keeps the server's programs off the PATH.
_PATH = os.pathsep.join([os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])
_USER = "nobody" if os.getuid() == 0 else None  # It refuses to run as root.


class Postgres:
    def __init__(self):
        self._programs = Path(program("initdb", _PATH)).resolve().parent
        self._port, self._numbers = free_port(), itertools.count()

    def __enter__(self):
        self._folder = tempfile.mkdtemp()
        if _USER:
            shutil.chown(self._folder, _USER)
        with self._run("initdb", "--auth=trust", "--username=corral", "--no-sync") as making:
            assert making.popen.wait() == 0, making.output
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self, *options):
        address = "-h", "127.0.0.1", "-p", self._port, "-k", ""
        self._server = self._run("postgres", *address, *options)
        self._server.wait_for("ready to accept connections")

    def stop(self):
        self._server.stop(signal.SIGINT)

    def new_database(self, options=""):
        """Return the URL of a new, empty database."""
        name, server = f"d{next(self._numbers)}", f"postgresql://corral@127.0.0.1:{self._port}"
        call(
            self._programs / "psql", f"{server}/postgres", "-c", f"CREATE DATABASE {name} {options}"
        )
        return f"{server}/{name}"

    def add_file(self, name, content):
        """Put a file in the server's folder, where only the server may read it."""
        path = Path(self._folder, name)
        path.write_bytes(content)
        path.chmod(0o600)
        if _USER:
            shutil.chown(path, _USER)
        return path

    @contextlib.contextmanager
    def pooled(self, url):
        """Yield a database's URL behind a PgBouncer that shares connections by transaction."""
        port = free_port()
        settings = (
            f"[databases]\n* = host=127.0.0.1 port={self._port} user=corral\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
            "server_round_robin = 1\n"
        )
        path = self.add_file("pgbouncer.ini", settings.encode())
        start = functools.partial(subprocess.Popen, user=_USER)
        with Process(program("pgbouncer", f"{_PATH}:/usr/sbin"), path, program=start) as pooler:
            pooler.wait_for("process up")
            yield url.replace(f":{self._port}/", f":{port}/")

    def _run(self, name, *arguments):
        start = functools.partial(subprocess.Popen, user=_USER)
        return Process(
            self._programs / name, "-D", self._folder, *arguments, program=start, cwd=self._folder
        )
