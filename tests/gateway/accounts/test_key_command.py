"""Listing and revoking keys, their roles and their expiry, and the check of their models."""

import logging
import os
import socket
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from typer.testing import CliRunner

from corral.cli import app, model_check
from corral.errors import SetupError
from corral.gateway.accounts.key_editing import add_key, remove_key, rotate_key
from corral.gateway.accounts.key_file import KeyFile
from corral.gateway.accounts.keys import digest
from corral.gateway.app import create_app
from corral.gateway.generation.services import Services
from corral.settings import GatewaySettings
from harness.api import Api
from harness.processes import run, wait_until
from tests.support import models
from tests.support.routes import SIGN_IN_PATHS, routes_of
from tests.support.scripted import Stack


@pytest.fixture(autouse=True)
def _leave_logging_alone(monkeypatch):
    """The command runs in this process, and would send all later logs to a closed stream."""
    monkeypatch.setattr("corral.cli.flags.set_up_logging", lambda as_json: None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.yaml"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    add_key(path, {"name": "narrow", "sha256": digest("narrow"), "models": []})
    add_key(path, {"name": "old", "sha256": digest("old"), "expires": "2020-01-31T18:00:00Z"})
    with Stack(GatewaySettings(api_key=["unused"], keys=str(path))) as stack:
        stack.add("smol", models.profile(models.SMOL))
        stack.key_file = path
        yield stack


def key(path, *arguments, **variables):
    """Run `corral key`, which must succeed or raise."""
    arguments = ["key", f"--keys={path}", *arguments]
    result = CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def holder(gateway, *arguments):
    api = Api(gateway.url, "smol", key(gateway.key_file, *arguments).stdout.strip())
    wait_until(lambda: api.http.get("/status").is_success)
    return api


def entry(name, more=""):
    return f"{{name: {name}, sha256: '{digest(name)}'{more}}}"


def test_a_monitor_key_reads_metrics_and_status_and_nothing_else(gateway):
    api = holder(gateway, "prometheus", "--monitor")
    for method, route in routes_of(create_app(Services(GatewaySettings()))):
        if route in SIGN_IN_PATHS:  # These ask for no key.
            continue
        is_open = route in ("/health", "/ready", "/metrics", "/status")
        assert api.http.request(method, route).status_code == (200 if is_open else 403), route
    error = api.refusal("/v1/completions", 403, prompt="Hi")
    assert error["code"] == "route_not_allowed" and "only /metrics and /status" in error["message"]
    assert api.refusal("/v1/messages", 403)["type"] == "permission_error"
    assert [worker["model"] for worker in api.workers()] == ["smol"]


def test_a_key_works_until_it_is_revoked(gateway):
    api = holder(gateway, "boss", "--admin", "--expires=1h")
    assert api.say() == ("Hello there", "stop") and api.http.get("/metrics").is_success
    assert key(gateway.key_file, "boss", "--revoke").stdout == ""
    wait_until(lambda: api.http.get("/status").status_code == 401)
    with pytest.raises(SetupError, match="has no key named boss"):
        key(gateway.key_file, "boss", "--revoke")


def test_an_expired_key_is_told_when_it_expired(gateway):
    api = Api(gateway.url, "smol", "old")
    error = api.refusal("/tokenize", 401, prompt="Hi")
    assert error["code"] == "invalid_api_key"
    assert "expired at 2020-01-31T18:00:00Z" in error["message"]
    assert api.http.get("/status", headers={"x-api-key": "unused"}).is_success


def test_the_log_of_a_refusal_names_the_key(gateway, caplog):
    def refused():
        lines = (getattr(record, "fields", {}) for record in caplog.records)
        return {(line.get("key"), line["status"]) for line in lines if line.get("error")}

    monitor = holder(gateway, "scraper", "--monitor")
    with caplog.at_level(logging.INFO, "corral"):
        monitor.refusal("/tokenize", 403, prompt="Hi")
        Api(gateway.url, "smol", "old").refusal("/tokenize", 401, prompt="Hi")
        assert wait_until(lambda: refused() >= {("scraper", 403), ("old", 401)})


@pytest.mark.parametrize("name", ["Ann Lee", "", "a" * 65, "ann\n"])
def test_a_bad_name_is_told_what_a_name_may_hold(path, name):
    with pytest.raises(SetupError, match="a name has 1 to 64 letters"):
        key(path, name)
    assert not path.exists()


@pytest.mark.parametrize(("text", "hours"), [("30d", 720), ("1h30m", 1.5), ("2w", 336)])
def test_a_duration_counts_from_now(path, text, hours):
    before = datetime.now(UTC).replace(microsecond=0)
    key(path, "ann", f"--expires={text}")
    assert (
        before <= KeyFile.read(path).keys[0].expires - timedelta(hours=hours) <= datetime.now(UTC)
    )


@pytest.mark.parametrize(
    ("text", "hour"),
    [
        ("2999-01-31", 0),
        ("2999-01-31T18:00", 18),
        ("2999-01-31 18:00:00", 18),
        ("2999-01-31T18:00:00Z", 18),
        ("2999-01-31T18:00:00+02:00", 16),
        ("2999-01-31T18:30:00-03:30", 22),
    ],
)
def test_a_date_or_time_means_the_same_in_the_flag_and_in_the_file(path, text, hour):
    bare, quoted = entry("bare", f", expires: {text}"), entry("quoted", f", expires: '{text}'")
    path.write_text(f"version: 1\nkeys:\n- {bare}\n- {quoted}\n")
    key(path, "flag", f"--expires={text}")
    expected = datetime(2999, 1, 31, hour, tzinfo=UTC)
    assert [each.expires for each in KeyFile.read(path).keys] == [expected] * 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("expires: 30d", "line 2: expires is not valid. Expected a date"),
        ("expires: 20310131", "Expected a date"),
        ("expires: 2031-02-30", "does not exist"),
        ("expires: '9999-12-31T23:00:00-05:00'", "Expected a date"),
        ("monitor: true, admin: true", "a monitor key takes none of"),
    ],
)
def test_a_bad_entry_is_explained(path, fields, message):
    path.write_text(f"version: 1\nkeys: [{entry('ann', f', {fields}')}]")
    with pytest.raises(SetupError, match=f"not a valid key file: .*{message}"):
        KeyFile.read(path)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("ann --expires=2020-01-31", {}, "2020-01-31T00:00:00Z, which has passed"),
        ("ann --expires=0d", {}, "has passed"),
        ("ann --expires=30", {}, "not a duration"),
        ("ann --expires=", {}, "not a duration"),
        ("ann --expires=99999999999d", {}, "before the year 10000"),
        ("ann --admin --monitor", {}, "--monitor does not go with --admin"),
        ("ann --monitor", {"CORRAL_ADMIN": "1"}, "--monitor does not go with CORRAL_ADMIN"),
        ("ann --monitor --tokens=5/day", {}, "--monitor does not go with --tokens"),
        ("ann --revoke --expires=1d", {}, "--revoke does not go with --expires"),
        ("ann --rotate --tokens=5/day", {}, "--rotate does not go with --tokens"),
        ("ann --rotate --revoke", {}, "--revoke does not go with --rotate"),
        ("--list --revoke", {}, "--list does not go with --revoke"),
        ("--list --admin", {}, "--list does not go with --admin"),
        ("ann", {"CORRAL_LIST": "1"}, "CORRAL_LIST shows all keys"),
        ("--list", {}, "Cannot read"),
    ],
)
def test_bad_flags_are_refused_and_make_no_key(path, arguments, variables, message):
    with pytest.raises(SetupError, match=message):
        key(path, *arguments.split(), **variables)
    assert not path.exists()


def test_only_list_does_without_a_name(path):
    result = CliRunner().invoke(app, ["key", f"--keys={path}", "--revoke"])
    assert result.exit_code == 2 and "Missing argument" in result.stderr


def test_variables_that_are_set_for_other_commands_contradict_nothing(path, gateway):
    variables = {"CORRAL_MODEL": "smol", "CORRAL_URL": gateway.url, "CORRAL_API_KEY": "unused"}
    assert "CORRAL_MODEL is not used" in key(path, "eye", "--monitor", **variables).stderr
    assert "only smol, because CORRAL_MODEL" in key(path, "ann", **variables).stderr
    assert [each.models for each in KeyFile.read(path).keys] == [None, ["smol"]]
    key(path, "ann", "--revoke", **variables)
    listed = key(path, "--list", **variables)
    assert (len(listed.stdout.splitlines()), listed.stderr) == (2, "")


def test_unset_fields_are_left_out_of_the_file(path):
    secret = key(path, "ann").stdout.strip()
    entries = [{"name": "ann", "sha256": digest(secret)}]
    assert yaml.safe_load(path.read_text()) == {"version": 1, "keys": entries}


def test_the_list_shows_everything_but_hashes(path):
    limits = ", models: [a, b], requests: 60/minute, tokens: 9/day, expires: 2020-01-31"
    path.write_text(f"version: 1\nkeys:\n- {entry('ann', limits)}\n")
    key(path, "boss", "--admin", "--expires=2999-01-31")
    key(path, "eye", "--monitor")
    assert run("key", "--list", env={"CORRAL_KEYS": str(path)}).stdout.splitlines() == [
        "name  role     models  requests   tokens  expires",
        "ann   user     a, b    60/minute  9/day   2020-01-31T00:00:00Z (expired)",
        "boss  admin    all     -          -       2999-01-31T00:00:00Z",
        "eye   monitor  -       -          -       never",
    ]


@pytest.mark.parametrize("name", ["ann", "bob", "cat"])
@pytest.mark.parametrize(
    ("indent", "newline", "encoding"), [("", "\n", "utf-8"), ("  ", "\r\n", "utf-16")]
)
@pytest.mark.parametrize("ending", ["\n# The end", "\n# Last\nversion: 1\n", ""])
def test_revoking_removes_the_entrys_lines_and_no_others(
    path, name, indent, newline, encoding, ending
):
    entries = {
        "ann": ["- name: ann  # Hers", f"  sha256: '{digest('ann')}'", "  models:", "  - a"],
        "bob": [f"- {entry('bob')}"],
        "cat": ["-", "  name: cat", f"  sha256: '{digest('cat')}'"],
    }

    def text(without):
        lines = ["# Ours 🦩", *["version: 1"] * ("version" not in ending), "keys:"]
        for each, own in entries.items():
            lines += ["", *(indent + line for line in [f"# {each}", *own * (each != without)])]
        return ("\n".join(lines) + ending).replace("\n", newline)

    path.write_bytes(text(None).encode(encoding))
    remove_key(path, name)
    assert path.read_bytes().decode(encoding).rstrip() == text(name).rstrip()


@pytest.mark.parametrize("layout", ["keys: [{}, {}]  # Ours\n", "keys:\n- {}\n# Ours\n- {}\n"])
@pytest.mark.parametrize("order", [("ann", "bob"), ("bob", "ann")])
def test_a_file_whose_keys_are_all_revoked_takes_new_ones(path, layout, order):
    path.write_text("version: 1\n" + layout.format(entry("ann"), entry("bob")))
    for name in order:
        remove_key(path, name)
    key(path, "cat")
    assert [each.name for each in KeyFile.read(path).keys] == ["cat"]
    assert "# Ours" in path.read_text()


def test_an_entry_that_another_refers_to_is_not_cut_out(path):
    ann, bob = entry("ann", ", models: &ours [a]"), entry("bob", ", models: *ours")
    path.write_text(text := f"version: 1\nkeys:\n- {ann}\n- {bob}\n")
    with pytest.raises(SetupError, match="Delete it by hand"):
        remove_key(path, "ann")
    assert path.read_text() == text


@pytest.mark.parametrize("api_key", ["", "narrow", "wrong"])
def test_only_a_name_that_nobody_serves_gets_a_warning(gateway, api_key):
    flags = ["--model=smol", "--model=smoll", f"--url={gateway.url}", f"--api-key={api_key}"]
    result = key(gateway.key_file, f"typo-{api_key}", *flags)
    assert result.stderr.count("Warning") == 1 and 'no model named "smoll"' in result.stderr
    assert Api(gateway.url, "smol", result.stdout.removesuffix("\n")).say()[1] == "stop"


def test_a_gateway_with_another_key_file_is_asked_with_the_api_key(gateway, path, monkeypatch):
    monkeypatch.setattr(model_check, "_RELOAD_SECONDS", 0)
    flags = [f"--url={gateway.url}", "--api-key=unused"]
    assert "Warning" not in key(path, "ann", "--model=smol", *flags).stderr
    assert 'no model named "big"' in key(path, "bob", "--model=big", *flags).stderr
    unchecked = key(path, "cat", "--model=smol", flags[0]).stderr
    assert "could not be checked" in unchecked and "refused the new key" in unchecked


@pytest.mark.parametrize("cause", ["No gateway answers", "did not answer", "is not an address"])
def test_the_key_is_made_when_no_gateway_can_be_asked(path, monkeypatch, cause):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if cause == "did not answer":
            silent.listen()
            monkeypatch.setattr(model_check, "_ANSWER_SECONDS", 0.1)
        scheme = "ftp" if cause == "is not an address" else "http"
        url = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"
        result = key(path, "ann", "--model=smol", f"--url={url}")
    assert "could not be checked" in result.stderr and cause in result.stderr
    assert KeyFile.read(path).keys[0].sha256 == digest(result.stdout.removesuffix("\n"))


def test_a_key_is_revoked_although_another_entry_is_broken(path):
    broken = f"- {entry('ann', ', modles: [a]')}\n"
    path.write_text(f"version: 1\nkeys:\n{broken}- {entry('bob')}\n")
    remove_key(path, "bob")
    assert path.read_text() == f"version: 1\nkeys:\n{broken}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("- name: ann\n  sha256: {}  # Hers\n", "- name: ann\n  sha256: {}\n  owner: {}  # Hers\n"),
        ("- sha256: '{}'\r\n  name: ann\r\n", "- sha256: '{}'\r\n  owner: {}\r\n  name: ann\r\n"),
        ("- {{name: ann, sha256: {}}}\n", "- {{name: ann, sha256: {}, owner: {}}}\n"),
    ],
)
def test_rotating_changes_the_hash_and_keeps_the_first_as_the_owner(path, before, after):
    opening = "# Ours 🦩\nversion: 1\nkeys:\n"
    path.write_bytes((opening + before.format(digest("first"))).encode("utf-8-sig"))
    for secret in ("second", "third"):
        rotate_key(path, "ann", digest(secret))
        expected = opening + after.format(digest(secret), digest("first"))
        assert path.read_bytes().decode("utf-8-sig") == expected


@pytest.mark.parametrize("arguments", ["bob", "ann --rotate", "ann --revoke"])
def test_an_edit_keeps_the_files_owner_and_mode(path, arguments):
    key(path, "ann")
    owner = (1234, 5678) if os.getuid() == 0 else (os.getuid(), os.getgroups()[-1])
    os.chown(path, *owner)
    path.chmod(0o640)
    before = path.read_text()
    key(path, *arguments.split())
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (*owner, 0o640)
    assert path.read_text() != before
