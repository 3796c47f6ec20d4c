"""A gateway with teams, in this process, and its callers."""

import contextlib
import tempfile
from pathlib import Path

import yaml

from corral.gateway.accounts.keys import digest
from corral.settings import GatewaySettings, from_flat
from harness.api import Api
from tests.support import models
from tests.support.scripted import Stack

ADMIN_KEY, PROXY_KEY = "unused", "the-proxy-key"
TEAMS = {
    "ops": {"members": ["root@example.com"], "admin": True},
    "staff": {"members": ["*@example.com"], "models": ["smol"]},
}
PRICES = {"smol": {"input": 1000, "cached": 100, "output": 2000}}


def write_keys(folder, *more):
    """Write a key file with an admin's key, a proxy's, and more whose secret is their name."""
    keys = [
        {"name": "admin", "sha256": digest(ADMIN_KEY), "admin": True},
        {"name": "proxy", "sha256": digest(PROXY_KEY), "proxy": True},
        *({"sha256": digest(key["name"]), **key} for key in more),
    ]
    path = Path(folder) / "keys.yaml"
    path.write_text(yaml.safe_dump({"version": 1, "keys": keys}))
    return path


@contextlib.contextmanager
def team_gateway(*keys, **settings):
    """A `Stack` with the model `smol`, `TEAMS` and `PRICES`. Its own client has the admin's key."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"keys": str(write_keys(folder, *keys)), "sign_in": True, **settings}
        with Stack(from_flat(GatewaySettings, settings)) as api:
            api.apply(teams=TEAMS, prices=PRICES)
            api.add("smol", models.profile(models.SMOL))
            yield api


def as_person(api, address, **headers):
    """A client whose `http` calls through the proxy key. A bare name is at example.com."""
    person = Api(api.url, api.model, PROXY_KEY)
    address = address if "@" in address else f"{address}@example.com"
    person.http.headers.update({"x-forwarded-email": address, **headers})
    return person


def with_new_key(person, name="laptop", **fields):
    """A client with a key that this person has just made."""
    made = person.http.post("/keys", json={"name": name, **fields}).raise_for_status().json()
    api = Api(person.url, person.model, made["key"])
    api.made = made
    return api
