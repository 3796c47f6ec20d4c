"""A Hugging Face hub on loopback, with one model whose commits a test makes."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

from huggingface_hub import constants

MODEL = "team/model"


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", cache
        self.env = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache)}
        self.commits, self.refs = {}, {}
        self.failures = {}
        """The status to answer with, by a word in the path."""
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def commit(self, folder, ref="main", **changed):
        files = {path.name: path.read_bytes() for path in folder.iterdir()} | changed
        commit = self.refs[ref] = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        return commit

    def stand_in(self, monkeypatch):
        """Make this process's hub client talk to this hub, and use its cache."""
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache))
        # The client waits between its attempts, for 23 seconds in all.
        clock = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)

    def snapshot(self, commit):
        return self.cache / "models--team--model" / "snapshots" / commit

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def _entry(name, content):
    """A file as the hub lists it. Git holds a pointer in place of weights."""
    entry, stored = {"type": "file", "path": name, "size": len(content)}, content
    if name.endswith((".safetensors", ".gguf")):
        oid = hashlib.sha256(content).hexdigest()
        spec = "https://git-lfs.github.com/spec/v1"
        stored = f"version {spec}\noid sha256:{oid}\nsize {len(content)}\n".encode()
        entry["lfs"] = {"oid": oid, "size": len(content), "pointerSize": len(stored)}
    return entry | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(stored), stored)).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        for word, status in hub.failures.items():
            if word in path:
                return self._reply(status, ratelimit='"api";r=0;t=0')
        route = re.search(rf"{MODEL}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?$", path)
        if not route:
            return self._reply(401, x_error_code="RepoNotFound")
        kind, ref, name = route.groups()
        if (commit := hub.refs.get(ref or "main", ref)) not in hub.commits:
            return self._reply(404, x_error_code="RevisionNotFound")
        files = hub.commits[commit]
        if kind == "resolve":
            entry = _entry(name, files[name])
            etag = entry.get("lfs", entry)["oid"]
            return self._reply(200, files[name], etag=etag, x_repo_commit=commit)
        listing = [_entry(*file) for file in files.items()]
        body = listing if kind == "tree" else {"id": MODEL, "sha": commit}
        return self._reply(200, json.dumps(body).encode())

    do_HEAD = do_GET

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"content_length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # A client may want only the start.
                self.wfile.write(body)

    def log_message(self, *_):
        pass
