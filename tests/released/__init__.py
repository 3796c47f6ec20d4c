"""What released commits offered and stored, as each wrote it, and the tests that hold to it."""

import json
from pathlib import Path

from harness.api import Api

DATA = Path(__file__).with_name("data")


def commits_with(name):
    """The commits that have a file of this name."""
    return sorted(path.parent.name for path in DATA.glob(f"*/{name}"))


def recorded(commit, name):
    return json.loads((DATA / commit / name).read_text())


def ask(api, path, body):
    """The reply to a GET, or to a POST if there is a body."""
    reply = api.http.get(path) if body is None else api.post(path, **body)
    assert reply.status_code == 200, reply.text
    return reply.text if path.endswith("/content") else reply.json()


def statuses_of_limited_keys(api, secrets):
    """What the key with a quota of requests, and that with a quota of tokens, get for a request."""
    apis = [Api(api.url, "m", secrets[name]) for name in ("hasty", "wordy")]
    return [each.post("/v1/completions", prompt="Hi", max_tokens=8).status_code for each in apis]


def differences(old, new, place=""):
    """Where `new` lacks or changes a part of `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = []
        for key, value in old.items():
            found += differences(value, new.get(key, ...), f"{place}.{key}")
        return found
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        found = []
        for index, pair in enumerate(zip(old, new, strict=True)):
            found += differences(*pair, f"{place}[{index}]")
        return found
    return [] if old == new else [f"{place}: {old!r} is now {new!r}"]
