"""Real coding agents, set up as `docs/clients.md` says, that can reach nothing but a gateway.

Each runs in a network namespace with only loopback, an empty environment and a new home folder.
There, port 8000 leads to the gateway through a socket file.
"""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from harness.processes import Process, wait_until
from harness.programs import ROOT, node_program, program

_UNSHARE = ["--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_INSIDE = """
ip link set lo up || exit
socat TCP-LISTEN:8000,bind=127.0.0.1,fork,reuseaddr "UNIX-CONNECT:$0" &
until ss -ltn | grep -q :8000; do sleep 0.05; done
exec "$@"
"""
_QUIET_CODEX = [
    "--config=check_for_update_on_startup=false",
    "--config=analytics.enabled=false",
    "--config=features.plugins=false",
    "--config=features.apps=false",
]
_QUIET_OPENCODE = {"OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1"}


class Agents:
    """Runs agents on the folder `project`, against one gateway."""

    def __init__(self, api, folder):
        self._api, self._home, self.project = api, folder / "home", folder / "project"
        self.project.mkdir()

    def codex(self, *arguments, with_catalog=True):
        """Run `codex exec`, and return its events."""
        config = self._documented("toml")
        if not with_catalog:
            config = re.sub("model_catalog_url.*", "", config)
        self._write(".codex/config.toml", config)
        command = [node_program("codex"), *_QUIET_CODEX, "exec", "--skip-git-repo-check", "--json"]
        return self._run([*command, *arguments])

    def opencode(self, *arguments):
        """Run `opencode run`, and return its events."""
        self._write(".config/opencode/opencode.json", self._documented("json"))
        command = [node_program("opencode"), "run", "--format=json", *arguments]
        return self._run(command, **_QUIET_OPENCODE)

    def _documented(self, language):
        page = (ROOT / "docs/clients.md").read_text()
        config = re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1]
        return config.replace("Qwen/Qwen3-8B", self._api.model)

    def _write(self, name, text):
        (self._home / name).parent.mkdir(parents=True, exist_ok=True)
        (self._home / name).write_text(text)

    def _run(self, command, **variables):
        program("ip")
        # A socket's path has room for only 108 bytes.
        with tempfile.TemporaryDirectory() as folder:
            path, gateway = Path(folder, "gateway"), self._api.url.removeprefix("http://")
            with Process(f"UNIX-LISTEN:{path},fork", f"TCP:{gateway}", program=[program("socat")]):
                wait_until(path.exists)
                done = subprocess.run(
                    [program("unshare"), *_UNSHARE, "sh", "-c", _INSIDE, path, *command],
                    cwd=self.project,
                    env={"PATH": os.environ["PATH"], "HOME": str(self._home), **variables},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=1800,
                )
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]
