"""Keys, their file, their permissions and their quotas."""

import contextlib
import signal
import stat
from pathlib import Path

import httpx
import pytest

from corral.gateway.accounts.key_editing import add_key
from corral.gateway.accounts.key_file import KeyFile
from corral.gateway.accounts.keys import digest
from corral.gateway.app import create_app
from corral.gateway.generation.services import Services
from corral.settings import GatewaySettings
from harness.api import Api
from harness.cluster import Cluster, ready
from harness.processes import Process, run, wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.forks import Forked
from tests.support.routes import OPEN_PATHS, SIGN_IN_PATHS, routes_of
from tests.support.scripted import Stack

CHAT = "/v1/chat/completions"
HI = [user("Hi")]


def new_key(path, name, *flags):
    return run("key", name, "--keys", path, *flags).stdout.strip()


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    path.write_text("version: 1\nkeys: []\n")
    with Stack(GatewaySettings(api_key=["unused"], keys=str(path))) as stack:
        for name in ("secret", "smol"):
            stack.add(name, models.profile(models.SMOL))

        def holder(name, *flags):
            api = Api(stack.url, "smol", new_key(path, name, f"--url={stack.url}", *flags))
            wait_until(lambda: api.http.get("/status").is_success)
            return api

        stack.holder, stack.key_file = holder, path
        yield stack


def test_every_gateway_route_needs_a_key_except_health_ready_and_sign_in(locked):
    routes = routes_of(create_app(Services(GatewaySettings())))
    assert len(routes) > 15
    http = httpx.Client(base_url=locked.url, trust_env=False)
    for method, path in routes:
        statuses = [
            http.request(method, path, headers=headers).status_code
            for headers in (
                {},
                {"authorization": "Bearer wrong"},
                {"authorization": "bearer unused"},
                {"x-api-key": "unused"},
            )
        ]
        needs_key = path not in (*OPEN_PATHS, *SIGN_IN_PATHS)
        assert [status == 401 for status in statuses] == [needs_key] * 2 + [False] * 2, path


def test_a_key_sees_and_uses_only_its_models(locked):
    ann = locked.holder("ann", "--model=smol")
    assert ann.say() == ("Hello there", "stop")
    for path, body in [
        (CHAT, {"messages": HI}),
        ("/tokenize", {"prompt": "a"}),
        ("/api/v1/token_check", {"prompts": [{"model": "secret", "prompt": "a"}]}),
    ]:
        assert ann.refusal(path, 403, model="secret", **body)["code"] == "model_not_allowed"
    shown = [ann.http.get(path).text for path in ("/v1/models", "/status", "/metrics")]
    assert not any(
        "secret" in text for text in [*shown, ann.post(CHAT, model="x", messages=HI).text]
    )


def test_quotas_refuse_with_the_time_to_wait_but_leave_counting_free(locked):
    bob, cat = locked.holder("bob", "--requests=2/hour"), locked.holder("cat", "--tokens=50/day")
    for api, unit in ((bob, "requests"), (cat, "tokens")):
        assert [
            api.post(CHAT, messages=HI, stream=stream).status_code for stream in (True, False)
        ] == [200, 200]
        refused = api.post(CHAT, messages=HI)
        assert (
            refused.status_code == 429
            and unit in refused.text
            and int(refused.headers["retry-after"]) > 3000
        )
        assert api.ok("/tokenize", prompt="Hi")["count"] == 1


def test_a_client_that_leaves_before_its_first_token_pays_for_its_prompt(locked):
    eve, engine = locked.holder("eve", "--tokens=10/day"), locked.engine
    engine.stall_after = 0
    with pytest.raises(httpx.ReadTimeout):
        eve.http.post(CHAT, json={"model": "smol", "messages": HI}, timeout=2)
    wait_until(lambda: engine.submits and engine.submits[-1].id in engine.cancelled)
    engine.reset()
    assert eve.refusal(CHAT, 429, messages=HI)["code"] == "rate_limit_exceeded"


def test_the_key_file_holds_hashes_and_is_read_again_unless_it_is_broken(locked):
    path = locked.key_file
    before = "# The team's keys\n" + path.read_text()
    path.write_text(before)
    dan = locked.holder("dan")
    assert dan.client.api_key not in path.read_text()
    whole = path.read_text()
    for broken in (f"{whole}keys: [", whole.replace("version: 1", "version: 2")):
        path.write_text(broken)
        assert "not" in run("gateway", "--port=0", "--keys", path).stderr
        assert dan.say()[1] == "stop"
    path.write_text("version: 1\nkeys:\n")
    assert wait_until(lambda: dan.http.get("/status").status_code == 401)


def test_adding_a_key_keeps_the_files_comments(tmp_path):
    path = tmp_path / "keys.yaml"
    new_key(path, "ann")
    path.write_text(f"# Ours\n{path.read_text()}")
    new_key(path, "bob")
    assert path.read_text().startswith("# Ours") and "bob" in path.read_text()
    assert "same name" in run("key", "bob", "--keys", path).stderr


ANN = f"name: ann, sha256: '{'1' * 64}'"


@pytest.mark.parametrize(
    "text",
    [
        "version: 1  # Ours\nkeys: []\n",
        "version: 1\nkeys:  # Ours\n",
        "# Ours\nversion: 1",
        f"version: 1\nkeys:\n      - {{{ANN}}}  # Ours\n",
        f"keys:\n  - {{{ANN}}}\n# Ours\nversion: 1\n",
        f"version: 1\r\nkeys: [{{{ANN}}}]  # Ours\r\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_is_added_to_any_layout_and_its_name_stays_text(tmp_path, text, encoding):
    path, names = tmp_path / "keys.yaml", ["no", "010", "1e3"]
    path.write_bytes(text.encode(encoding))
    for name in names:
        add_key(path, {"name": name, "sha256": digest(name), "models": ["on"]})
    keys = KeyFile.read(path).keys
    assert [key.name for key in keys] == ["ann"] * ("ann" in text) + names
    assert keys[-1].models == ["on"] and "# Ours" in path.read_text()


@pytest.mark.parametrize("opening", ["---\n", "# Ours\n\n# Too\n---\n", "# Ours\n---\n# Too\n"])
def test_adding_a_key_keeps_a_document_marker_and_the_comments_around_it(tmp_path, opening):
    path, text = tmp_path / "keys.yaml", f"{opening}version: 1\nkeys:\n- {{{ANN}}}\n"
    path.write_text(text)
    add_key(path, {"name": "bob", "sha256": digest("bob")})
    assert path.read_text() == f"{text}- name: bob\n  sha256: {digest('bob')}\n"


def test_a_linked_key_file_is_drafted_in_private_beside_its_target(tmp_path, monkeypatch):
    link, target = tmp_path / "keys.yaml", tmp_path / "volume" / "keys.yaml"
    target.parent.mkdir()
    target.write_text("version: 1\n")
    target.chmod(0o640)
    link.symlink_to(target)
    drafts, write = [], Path.write_bytes

    def watched(path, content):
        write(path, content)
        drafts.append((path.parent, stat.S_IMODE(path.stat().st_mode)))

    monkeypatch.setattr(Path, "write_bytes", watched)
    add_key(link, {"name": "bob", "sha256": digest("bob")})
    assert drafts == [(target.parent, 0o600)]
    assert link.is_symlink() and [key.name for key in KeyFile.read(link).keys] == ["bob"]
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.slow
def test_gateways_share_quotas_through_redis_and_keep_their_own_without_it(tmp_path):
    path = tmp_path / "keys.yaml"
    key = new_key(path, "ann", "--requests=3/hour")
    with Cluster(redis=True, program=Forked) as cluster:
        first, second = (cluster.gateway(f"--keys={path}", key=key) for _ in range(2))
        worker = cluster.worker("--token-interval=0")
        ready(first, worker), ready(second, worker)

        def statuses(*apis):
            return [api.post(CHAT, messages=HI, max_tokens=1).status_code for api in apis]

        assert statuses(first, first, second, second) == [200, 200, 200, 429]
        cluster.redis.stop(signal.SIGKILL)
        assert statuses(first, first) == [200, 429]


def test_keys_that_are_made_at_the_same_moment_are_all_kept(tmp_path):
    path, names = tmp_path / "keys.yaml", [f"k{number}" for number in range(8)]
    with contextlib.ExitStack() as stack:
        making = [
            stack.enter_context(Process("key", name, "--keys", path, program=Forked))
            for name in names
        ]
        assert [each.popen.wait(60) for each in making] == [0] * 8
    assert sorted(key.name for key in KeyFile.read(path).keys) == names
