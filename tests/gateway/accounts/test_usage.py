"""`/usage` and `corral usage`."""

import json

import pytest
from typer.testing import CliRunner

from corral.cli import app
from corral.gateway.accounts.key_editing import add_key
from corral.gateway.accounts.keys import digest
from tests.support import models
from tests.support.lasting import as_key, gateway_on, sql


@pytest.fixture
def team(database, tmp_path):
    """Ann has asked two models today and one long ago, and Bob one. `api` has an admin's key."""
    keys = tmp_path / "keys.yaml"
    for name in ("ann", "bob"):
        add_key(keys, {"name": name, "sha256": digest(name)})
    add_key(keys, {"name": "boss", "sha256": digest("unused"), "admin": True})
    with gateway_on(database, keys=str(keys)) as api:
        ann, bob = as_key(api, "ann"), as_key(api, "bob")
        api.add("other", models.profile(models.SMOL))
        ann.say(), ann.say(stream=True), bob.say(), as_key(api, "ann").say()
        ann.ok("/tokenize", prompt="Counting is free"), ann.refusal("/v1/completions")
        old = f"'2020-02-29', '{digest('ann')}', 'ann', '', 'smol', 'gone', '', 5, 50, 6, 7, 0"
        sql(database, f"INSERT INTO usage VALUES ({old})")
        yield api


def rows(api, **query):
    found = api.http.get("/usage", params=query).json()["rows"]
    assert all(row.pop("cost") == 0 for row in found)  # No model has a price.
    return [tuple(row.values()) for row in found]


def test_a_key_sees_its_own_usage_and_an_admin_everyones(team, monkeypatch):
    assert as_key(team, "bob").http.get("/usage").json()["rows"] == [
        {
            "key": "bob",
            "model": "smol",
            "requests": 1,
            "prompt_tokens": 31,
            "completion_tokens": 3,
            "cached_tokens": 0,
            "cost": 0,
        }
    ]
    assert rows(team) == [
        ("ann", "other", 1, 31, 3, 0),
        ("ann", "smol", 7, 112, 12, 7),
        ("bob", "smol", 1, 31, 3, 0),
    ]
    assert rows(team, by="day")[0] == ("2020-02-29", 5, 50, 6, 7)
    for since in ("yesterday", "7d", "24h", "2020-03-01", "2020-02-29T23:00-05:00", "1600000000"):
        assert rows(team, by="Key", since=since) == [("ann", 3, 93, 9, 0), ("bob", 1, 31, 3, 0)]
    assert rows(team, by="model", until="2020-02-29") == [("smol", 5, 50, 6, 7)]
    for param, value in [("by", "colour"), ("since", "last week"), ("until", "999999w")]:
        error = team.http.get("/usage", params={param: value}).json()["error"]
        assert error["param"] == param and value in error["message"]

    monkeypatch.setattr("corral.cli.flags.set_up_logging", lambda **_: None)

    def command(*flags):
        return (
            CliRunner().invoke(app, ["usage", "--url", team.url, "--api-key=unused", *flags]).stdout
        )

    assert json.loads(command("--json")) == team.http.get("/usage").json()
    assert command("--csv", "--by=model", "--since=7d").splitlines() == [
        "model,requests,prompt_tokens,completion_tokens,cached_tokens,cost",
        "other,1,31,3,0,0.0",
        "smol,3,93,9,0,0.0",
    ]
    assert command().splitlines()[-1].split() == ["total", "9", "174", "18", "7", "0.0000"]
