"""`corral serve` with a cluster file that a test saves again."""

import contextlib
import re

import psutil
import yaml

from harness.processes import Process, wait_until
from tests.support.fleets import FleetApi
from tests.support.forks import Forked


class Served(FleetApi):
    def __init__(self, process, path):
        super().__init__(process.wait_for(r"ready at (\S+)/v1")[1], "m")
        self.process, self.path = process, path

    def standbys(self):
        family = psutil.Process(self.process.popen.pid).children()
        return [each for each in family if "standby" in each.cmdline()]

    def file_errors(self):
        return self.http.get("/status").json()["file_errors"]

    def save(self, *sections, text=None, **more):
        """Save the file, and return what was logged until it was applied or refused."""
        start = len(self.process.output)
        write(self.path, sections, text, **more)
        outcome = r"Applied \S+\n|stays as it was"
        wait_until(lambda: re.search(outcome, self.process.output[start:]), 200)
        return self.process.output[start:]


def write(path, sections, text=None, **more):
    # The file's port would clash, so the flag must win.
    content = {"gateway": {"port": 1, "api_key": "env:TEAM_KEY"}, "models": list(sections), **more}
    path.with_suffix(".new").write_text(text or yaml.safe_dump(content))
    path.with_suffix(".new").replace(path)


@contextlib.contextmanager
def served_file(folder, *sections, env=None, **more):
    write(path := folder / "fleet.yaml", sections, **more)
    env = {"TEAM_KEY": "unused", **(env or {})}
    with Process("serve", path, "--port=0", "--no-ui", env=env, program=Forked) as process:
        yield Served(process, path)
        family = psutil.Process(process.popen.pid).children(recursive=True)
        assert process.stop() == 0 and "Traceback" not in process.output
        assert not any(each.is_running() for each in family)
