"""`corral` processes that are forked from one which has done the slow part of starting.

Each runs the real command line in a process of its own. Tests of starting itself, and of settings
that libraries read when they are imported, start a new interpreter instead.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


class Forked:
    """Stands in for `Popen`, as the `program` of a `Process` or a `Cluster`."""

    def __init__(self, arguments, *, stdout, env, cwd, **_):
        self._process = _CONTEXT.Process(target=_run, args=[arguments, stdout.name, env, cwd])
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("corral", timeout)
        return self.poll()

    def send_signal(self, how):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, how)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, log, env, cwd):
    from corral.cli import main

    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or ".")
    sys.argv = ["corral", *arguments]
    main()
