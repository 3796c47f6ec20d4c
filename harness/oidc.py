"""A real OpenID Connect provider on loopback: npm's `oidc-provider`."""

import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path

import httpx

from harness.processes import Process, free_port
from harness.programs import node_program, program

CLIENT_SECRET = "the secret of the client corral"


class OidcProvider(contextlib.ExitStack):
    """Its form has the field `Name` and the button `Continue`. `sites` are where Corral is."""

    def __init__(self, *sites):
        super().__init__()
        self._port = free_port()
        self._settings = {"redirect_uris": [f"{site}/auth/callback" for site in sites]}
        self._settings["accounts"] = {}
        issuer = f"http://127.0.0.1:{self._port}"
        self.section = {"issuer": issuer, "client_id": "corral", "client_secret": "env:OIDC_SECRET"}
        self.env = {"OIDC_SECRET": CLIENT_SECRET}

    def __enter__(self):
        node_program("tsc")  # `make test` installs the provider beside it.
        self._file = Path(self.enter_context(tempfile.TemporaryDirectory())) / "provider.json"
        self._file.write_text(json.dumps(self._settings))
        script = Path(__file__).with_name("oidc_provider.mjs")
        arguments = script, self._port, self._file, Path(sys.prefix) / "node/node_modules"
        self.process = Process(*arguments, program=[program("node")], env=self.env)
        self.enter_context(self.process).wait_for("The provider listens")
        return self

    def add(self, name, **claims):
        """Make or change an account. By default its address is NAME@example.com, and verified."""
        claims = {"email": f"{name}@example.com", "email_verified": True} | claims
        self._settings["accounts"][name] = claims
        self._file.write_text(json.dumps(self._settings))


def sign_in(site, name, browser=None, path="/auth/sign-in"):
    """Sign in as a browser would. Return the client with its cookies, and the callback's reply."""
    browser = browser or httpx.Client(base_url=site, trust_env=False, timeout=60)
    reply = browser.get(path, headers={"accept": "text/html"})
    while reply.url.path != "/auth/callback":
        if reply.next_request:
            reply = browser.send(reply.next_request)
        else:
            assert "<form" in reply.text, reply.text
            if 'name="xsrf"' in reply.text:  # The provider asks before it changes the account.
                action = re.search(r'action="([^"]+)"', reply.text)[1]
                fields = re.findall(r'name="(\w+)" value="([^"]*)"', reply.text)
                reply = browser.post(action, data=dict(fields))
            else:
                reply = browser.post(reply.url, data={"name": name})
    return browser, reply
