"""Every route of every role checks the host, the origin, the caller and the size first."""

import http.client
import json
import re
import socket
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import gradio
import httpx
import pytest
from starlette.datastructures import Headers
from starlette.routing import Mount
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from corral.controller.app import create_app as create_controller
from corral.controller.backends import MemoryBackend
from corral.controller.store import Store
from corral.errors import OriginForbidden
from corral.gateway.app import create_app
from corral.gateway.generation.services import Services
from corral.protocol.wire import LINK_PATH
from corral.runtime.server import listen
from corral.runtime.sites import SitePolicy
from corral.runtime.threads import ThreadPools
from corral.settings import AccessSettings, GatewaySettings, ServerSettings, WorkerSettings
from corral.webui.routes import script_routes
from corral.workers.link import LinkServer
from harness.api import Api
from harness.cluster import Cluster, ready
from harness.processes import Process, free_port, memory_growth, wait_until
from tests.support import models
from tests.support.forks import Forked
from tests.support.routes import OPEN_PATHS, SIGN_IN_PATHS
from tests.support.scripted import ScriptedEngine
from tests.webui.browsing import ui_for

SECRET = "a long phrase"
TOO_BIG = {"content-length": str(2**40)}


def routes_of(app, root=""):
    return [
        (method, root + re.sub(r"\{.*?\}", "x", route.path))
        for route in app.routes
        if not isinstance(route, Mount)
        for method in getattr(route, "methods", None) or ()
    ]


def ui_routes(root=""):
    """The scripts' routes, and all that Gradio brings along."""
    own = routes_of(script_routes(ThreadPools()), f"{root}/corral")
    gradios = gradio.routes.App.create_app(gradio.Blocks(analytics_enabled=False))
    return [*own, ("GET", f"{root}/corral/static/chat.js"), *routes_of(gradios, root)]


def status(url, method, path, headers):
    """Send the headers alone, so that a reply shows that no body was waited for."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    try:
        connection.request(method, path, headers={"content-length": "10"} | headers)
        return connection.getresponse().status
    finally:
        connection.close()


def worker_url(controller, **headers):
    (worker,) = httpx.get(f"{controller}/v2/snapshot", headers=headers).json()["workers"]
    return worker["url"], f"ws{worker['url'][4:]}{LINK_PATH}/{worker['id']}"


@pytest.fixture(scope="module")
def routes():
    engine = ScriptedEngine(models.profile(models.SMOL), 100)
    return {
        "gateway": routes_of(create_app(Services(GatewaySettings()))),
        "controller": routes_of(create_controller(Store(MemoryBackend()))),
        "worker": routes_of(LinkServer("w", engine, WorkerSettings()).app),
        "ui": ui_routes(),
    }


@pytest.fixture(scope="module")
def keyless():
    """Each role in a process of its own, with no secret anywhere."""
    flags = "--allowed-host=LLM.example", "--cors-origin=http://localhost:5173/", "--database=none"
    with Cluster(program=Forked) as cluster:
        api = cluster.gateway(*flags)
        ready(api, cluster.worker("--token-interval=0"))
        api.ui = cluster.enter_context(ui_for(api.url))
        worker, api.link = worker_url(cluster.urls[0])
        api.urls = {"gateway": api.url, "controller": cluster.urls[0], "worker": worker}
        api.urls["ui"] = api.ui.page.rstrip("/")
        yield api


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """`corral serve` with a key, whose cluster file asks for nothing else."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "fleet.yaml").write_text(
        "gateway: {api_key: 'env:K', max_values: 1000}\n"
        f"models: [{{model: {models.SMOL}, name: m, engine: synthetic}}]\n"
    )
    env = {"K": SECRET, "CORRAL_API_KEY": "a client's", "XDG_STATE_HOME": str(folder)}
    flags = folder / "fleet.yaml", "--port=0", "--database=none"
    with Process("serve", *flags, env=env, program=Forked) as process:
        api = Api(process.wait_for(r"ready at (\S+)/v1")[1], "m", SECRET)
        api.controller = process.wait_for(r"--controller (http\S+)")[1]
        api.process, api.env = process, {"XDG_STATE_HOME": str(folder)}
        (api.token_file,) = (folder / "corral").iterdir()
        yield api


@pytest.mark.parametrize("role", ["gateway", "controller", "worker", "ui"])
@pytest.mark.parametrize(
    ("headers", "refusal"),
    [
        ({"host": "rebound.example:8000"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"}, 403),
        (TOO_BIG, 413),
    ],
)
def test_without_a_secret_every_route_refuses_other_sites(keyless, routes, role, headers, refusal):
    assert routes[role]
    for method, path in routes[role]:
        assert status(keyless.urls[role], method, path, headers) == refusal, (method, path)


def test_a_page_cannot_open_a_workers_link(keyless):
    with pytest.raises(InvalidStatus, match="403"):
        connect(keyless.link, origin="http://page.example")


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"host": "localhost:9000", "origin": "http://localhost:9000"},
        {"host": "[::1]:8000"},
        {"host": "llm.example:8443", "origin": "https://llm.example:8443"},
        {"origin": "https://llm.example"},
        {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"},
        {"origin": "http://localhost:5173", "sec-fetch-site": "cross-site"},
        {"content-type": "application/x-www-form-urlencoded"},
    ],
)
def test_programs_proxies_and_listed_sites_need_no_key(keyless, headers):
    reply = httpx.post(f"{keyless.url}/tokenize", content='{"prompt": "Hi"}', headers=headers)
    assert reply.json()["count"] == 1


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"host": "127.0.0.1.example"}, "--allowed-host"),
        ({"host": "192.0.2.1"}, "--allowed-host"),
        ({"host": "localhost@other.example"}, "--allowed-host"),
        ({"origin": "http://llm.example:3000"}, "--cors-origin"),
    ],
)
def test_a_refusal_names_its_flag_in_the_requests_dialect(keyless, headers, flag):
    error = httpx.post(f"{keyless.url}/v1/messages", headers=headers).json()["error"]
    assert error["type"] == "permission_error" and flag in error["message"]


def test_with_a_key_every_route_but_the_page_needs_a_caller(served, routes):
    worker, link = worker_url(
        served.controller, authorization=f"Bearer {served.token_file.read_text()}"
    )
    everything = {
        served.url: [*routes["gateway"], *ui_routes("/ui")],
        served.controller: routes["controller"],
        worker: routes["worker"],
    }
    wrong = {"authorization": "Bearer wrong", "x-corral-key": "wrong"}
    open_to_all = set()
    for url, listed in everything.items():
        for method, path in listed:
            if {status(url, method, path, headers) for headers in ({}, wrong)} != {401}:
                assert status(url, method, path, {}) == 413  # So it takes no body.
                open_to_all.add(path)
    page = "/", "/config", "/theme.css", "/favicon.ico", "/manifest.json", "/assets/x", "/static/x"
    page = {f"/ui{path}" for path in (*page, "/corral/static/chat.js")}
    assert open_to_all == {*OPEN_PATHS, *SIGN_IN_PATHS, *page}
    with pytest.raises(InvalidStatus, match="403"):
        connect(link)


def test_with_a_key_any_name_reaches_the_gateway_and_its_page(served):
    headers = {"host": "team-server", "x-corral-key": "a%20long%20phrase"}
    assert served.http.get("/v1/models", headers=headers).is_success
    assert httpx.get(f"{served.url}/ui/", headers={"host": "team-server"}).is_success
    assert served.http.post("/ui/corral/status", headers=headers).json()["models"]
    assert served.http.post("/ui/gradio_api/upload", headers=headers).status_code == 404


def test_the_root_leads_to_the_page(served):
    reply = httpx.get(served.url, follow_redirects=True)
    assert reply.is_success and reply.url == f"{served.url}/ui/"
    assert status(served.url, "POST", "/", {}) == 401


def test_a_secret_with_spaces_is_one_key_and_a_clients_variable_is_none(served):
    assert served.say(max_tokens=1)[1] == "length"
    for wrong in ("a", "phrase", "a client's"):
        assert Api(served.url, key=wrong).http.get("/status").status_code == 401


def test_only_its_user_can_join_the_fleet_of_serve(served):
    assert stat.S_IMODE(served.token_file.stat().st_mode) == 0o600
    assert served.token_file.read_text() not in served.process.output
    joining = "--controller", served.controller
    worker = "worker", models.SMOL, "--engine=synthetic", "--name=m", *joining
    for command in (worker, ("gateway", "--port=0", *joining)):
        with Process(*command, program=Forked) as stranger:
            assert stranger.popen.wait(60) == 2 and "missing or wrong" in stranger.output
    with Process(*worker, env=served.env, program=Forked) as own:
        assert ready(served, own)


def test_the_uis_routes_have_the_gateways_limits(served):
    def post(route, content):
        headers = {"x-corral-key": SECRET, "content-type": "application/json"}
        return served.http.post(f"/ui/corral/{route}", content=content, headers=headers)

    growth = memory_growth(served.process)
    braces = "[" + "{}," * 3_000_000 + "{}]"
    assert "--max-values" not in post("count", '{"messages": []}').text
    assert "the limit is 1000" in post("count", f'{{"messages": {braces}}}').text
    typed = {"model": "m", "source": braces, "reading": "Conversation (JSON)"}
    assert "the limit is 1000" in post("split", json.dumps(typed)).text
    assert post("render", "[" + "1," * 1_000_000 + "1]").status_code == 400
    assert growth() < 200e6
    assert status(served.url, "POST", "/ui/corral/text", {"x-corral-key": SECRET} | TOO_BIG) == 413
    assert post("text", "\r" * 1000).json() == "\n" * 1000


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ("gateway --host=0.0.0.0", {}, "--no-auth"),
        ("serve --host=0.0.0.0", {}, "--no-auth"),
        ("gateway", {"CORRAL_API_KEY": ""}, "CORRAL_API_KEY is empty"),
        ("serve --host=0.0.0.0", {"CORRAL_API_KEY": " "}, "CORRAL_API_KEY is empty"),
        ("gateway --api-key=", {}, "--api-key is empty"),
        ("gateway", {"CORRAL_KEYS": ""}, "--keys is empty"),
        ("controller", {"CORRAL_CLUSTER_TOKEN": ""}, "CORRAL_CLUSTER_TOKEN is empty"),
        ("gateway --allowed-host=https://llm.example", {}, "is not a name such as"),
    ],
)
def test_an_open_or_empty_set_up_does_not_start(arguments, env, message):
    with Process(*arguments.split(), "--port=0", env=env, program=Forked) as process:
        assert process.popen.wait(60) == 2
        assert message in process.output and "Traceback" not in process.output


def test_no_auth_opens_a_gateway_under_its_addresses_and_its_own_name():
    flags = "--host=0.0.0.0", "--no-auth", f"--port={(port := free_port())}", "--database=none"
    with Process("gateway", *flags, program=Forked) as process:
        process.wait_for("listens at")
        statuses = [
            httpx.get(f"http://127.0.0.1:{port}/health", headers={"host": host}).status_code
            for host in ("192.0.2.1:8000", socket.gethostname(), "rebound.example")
        ]
    assert statuses == [200, 200, 403]


def test_a_ui_does_not_open_a_gateway_without_keys_to_the_network(keyless):
    with Process("ui", "--host=0.0.0.0", "--port=0", "--url", keyless.url, program=Forked) as ui:
        assert ui.popen.wait(60) == 2 and "--no-auth" in ui.output


@pytest.mark.full
def test_nor_does_one_that_started_before_its_gateway():
    port, own = free_port(), free_port()
    flags = "--host=0.0.0.0", f"--port={own}", f"--url=127.0.0.1:{port}"
    with Process("ui", *flags, program=Forked) as ui:
        ui.wait_for("UI is at")
        with Process("gateway", f"--port={port}", program=Forked):
            url = f"http://127.0.0.1:{own}/corral/fleet"
            assert wait_until(lambda: "--no-auth" in httpx.post(url).text)


def test_the_documented_backup_is_private(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/database.md").read_text()
    (line,) = re.findall(r"^.*sqlite3 .*\.backup.*$", manual, re.MULTILINE)
    env = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / ".local/share")}
    with Cluster(env=env, program=Forked) as cluster:
        cluster.gateway().client.files.create(file=b"private", purpose="batch")
        with Process("-c", f"umask 022; {line}", program=["sh"], env=env, cwd=tmp_path) as backup:
            assert backup.popen.wait(60) == 0, backup.output
    (copy,) = tmp_path.glob("*.db")
    assert b"private" in copy.read_bytes() and stat.S_IMODE(copy.stat().st_mode) == 0o600


def test_a_servers_own_name_lets_no_page_of_another_port_in():
    listener = listen(0, ServerSettings(host="localhost"))
    with listener.socket:
        policy = SitePolicy(listener.with_own_name(AccessSettings()))
        host = f"localhost:{listener.socket.getsockname()[1]}"
    policy.check(Headers({"host": host, "origin": f"http://{host}"}))
    with pytest.raises(OriginForbidden):
        policy.check(Headers({"host": host, "origin": "http://localhost"}))


def test_any_process_that_imports_corral_sends_no_telemetry_to_the_hub():
    code = "import corral.deploy, huggingface_hub.constants as c; print(c.HF_HUB_DISABLE_TELEMETRY)"
    printed = subprocess.check_output([sys.executable, "-c", code], env={}, text=True)
    assert printed == "True\n"
