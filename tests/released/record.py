"""Records this checkout as a release: python -m tests.released.record COMMIT

It writes into `data/COMMIT`. A `cluster.yaml` that is already there is recorded too.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import httpx
import yaml
from msgspec.json import encode
from playwright.sync_api import expect, sync_playwright

from corral.protocol.membership import ModelInfo, Report
from corral.settings import GatewaySettings
from harness.batches import batch_when, chat_body, lines_of, start_batch
from harness.cluster import Cluster, ready
from harness.models import profile
from harness.pictures import data_url, picture
from harness.processes import CORRAL, call, free_port, wait_until
from tests.released import DATA, ask, interface, statuses_of_limited_keys
from tests.released.dumps import dump_database, dump_redis
from tests.released.models import make_model
from tests.support.dialogues import HISTORY, TOOL, user
from tests.support.scripted import Stack
from tests.webui import browsing
from tests.webui.browsing import box, button, send, turns

RESPONSES = "/v1/responses"
SHORT = {"input": "Hi", "max_output_tokens": 4}
_CALLS = [
    user("Note it, and patch it."),
    {
        "type": "function_call",
        "call_id": "1",
        "namespace": "notes",
        "name": "add",
        "arguments": "{}",
    },
    {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+ a"},
    {"type": "function_call_output", "call_id": "1", "output": "Added."},
    {"type": "custom_tool_call_output", "call_id": "2", "output": "Patched."},
]
_PICTURE = picture(size=(12, 8))


class Recorder:
    """Has a `corral` program store things, and saves them with what it then says of them."""

    def __init__(self, commit, scratch, program=CORRAL):
        self.folder, self.scratch, self.program = DATA / commit, scratch, program
        self.folder.mkdir(exist_ok=True)
        self.keys = self.folder / "keys.yaml"
        self.keys.unlink(missing_ok=True)
        self.secrets = {}
        self.chat = make_model(scratch, "chat")

    def save(self, name, content):
        (self.folder / name).write_text(_in_lines(content) + "\n")

    def add_key(self, name, *flags):
        self.secrets[name] = call(*self.program, "key", name, "--keys", self.keys, *flags).strip()
        self.save("secrets.json", self.secrets)

    def add_first_keys(self):
        self.add_key("ann", "--tokens=99999/day")
        self.add_key("bob", "--model=other")
        self.add_key("hasty", "--requests=1/day")
        self.add_key("wordy", "--tokens=10/day")

    def spend_quotas(self, api):
        assert statuses_of_limited_keys(api, self.secrets) == [200, 200]
        wait_until(lambda: statuses_of_limited_keys(api, self.secrets) == [429, 429])

    def save_interface(self):
        self.save("flags.json", interface.flags())
        with tempfile.TemporaryDirectory() as folder, interface.scripted_fleet(Path(folder)) as api:
            self.save("routes.json", interface.routes(api))
            self.save("replies.json", interface.replies(api))
            self.save("metrics.json", interface.metrics(api))

    def save_serve_config(self):
        printed = call(*self.program, "up", "cluster.yaml", "--dry-run", cwd=self.folder)
        self.save("serve.json", yaml.safe_load(printed.replace(str(self.folder), "FOLDER")))

    def save_bench(self):
        with Cluster(program=self.program) as cluster:
            api = cluster.gateway()
            ready(api, cluster.worker(model=self.chat))
            flags = ["--url", api.url, "--json", "--chats=2", "--turns=2", "--max-tokens=4"]
            self.save("bench.json", json.loads(call(*self.program, "bench", *flags)))

    @contextlib.contextmanager
    def fleet(self, *flags, redis=False):
        """A gateway as the key `ann` sees it, with a worker for `m`."""
        with Cluster(redis=redis, program=self.program) as cluster:
            api = cluster.gateway("--keys", self.keys, *flags, key=self.secrets["ann"])
            api.worker = cluster.worker(model=self.chat)
            ready(api, api.worker)
            yield cluster, api

    def save_redis(self, more=lambda cluster, api: []):
        with self.fleet(redis=True) as (cluster, api):
            questions = more(cluster, api)
            questions.append(["/tokenize", {"messages": HISTORY, "tools": [TOOL]}])
            questions += _about_response(api.ok(RESPONSES, **SHORT)["id"])
            self.spend_quotas(api)
            api.worker.stop()
            answered = _answered(api, [*questions, ["/v1/models", None]])
            dump = dump_redis(cluster.redis_url)
            self.save("redis.json", {"keys": dump, "answered": answered})

    def add_newer_things_to_redis(self, cluster, api):
        """Calls and an image in responses, other kinds of profile, a forgotten name, a report."""
        seeing = make_model(self.scratch, "seeing")
        worker = cluster.worker("--name=gone", model=seeing, name="seeing")
        ready(api, worker)
        parts = [{"type": "input_image", "image_url": data_url(_PICTURE)}]
        with_image = api.ok(RESPONSES, **SHORT | {"model": "seeing", "input": [user(parts)]})
        with_calls = api.ok(RESPONSES, **SHORT | {"input": _CALLS})
        worker.stop()
        wait_until(lambda: api.http.delete("/v1/models/gone").is_success)

        reranker = profile(make_model(self.scratch, "reranker"))
        declared = ModelInfo("reranker", reranker.revision, 4096, created=0, on_demand=True)
        with httpx.Client(base_url=f"{cluster.urls[0]}/v1", trust_env=False) as controller:
            controller.put(f"/profiles/{reranker.revision}", content=encode(reranker))
            controller.put("/reports/file", content=encode(Report("file", [declared])))
        wait_until(lambda: api.post("/tokenize", model="reranker", prompt="Hi").is_success)
        return [
            *_about_response(with_image["id"], model="seeing"),
            *_about_response(with_calls["id"]),
        ]

    def save_database(self, more=lambda cluster, api: []):
        """The gateway is killed in the middle of a batch and of a background response."""
        path = self.scratch / "corral.db"
        with self.fleet(f"--database=sqlite:///{path}") as (cluster, api):
            questions = more(cluster, api)
            questions += _about_response(api.ok(RESPONSES, **SHORT)["id"])
            lines = lines_of([chat_body("m", max_tokens=4), chat_body("m", max_tokens="many")])
            ended = batch_when(api.client, start_batch(api.client, lines))
            questions.append([f"/v1/batches/{ended.id}", None])
            for file_id in (ended.input_file_id, ended.output_file_id, ended.error_file_id):
                questions += [[f"/v1/files/{file_id}{end}", None] for end in ("", "/content")]
            answered = _answered(api, questions)
            self.spend_quotas(api)

            lines = lines_of([chat_body("m", max_tokens=4), chat_body("m", max_tokens=200)])
            batch = start_batch(api.client, lines)
            batch_when(api.client, batch, lambda now: now.request_counts.completed)
            response = api.ok(RESPONSES, input="Hi", max_output_tokens=200, background=True)
            with api.client.responses.retrieve(response["id"], stream=True) as events:
                next(event for event in events if event.type == "response.output_text.delta")
            usage = api.http.get("/usage").json()["rows"]  # This also saves the counts.
            api.process.stop(signal.SIGKILL)
        unfinished = {"batch": batch.id, "response": response["id"]}
        said = {"usage": usage, "answered": answered}
        self.save("database.json", dump_database(path) | {"unfinished": unfinished} | said)

    def add_battle(self, cluster, api):
        ready(api, cluster.worker("--stop-id=0", model=self.chat, name="rival"))
        battle = f"/arena/battles/{api.http.post('/arena/battles').json()['id']}"
        for side in "ab":
            body = {"messages": [user("Hi")], "max_tokens": 4}
            api.http.post(f"{battle}/{side}/chat/completions", json=body).raise_for_status()
        api.http.post(f"{battle}/vote", json={"winner": "a"}).raise_for_status()
        return [[battle, None]]

    def save_browser(self):
        """A deleted chat, and one with a title, settings, files, an error, versions and a draft."""
        with (
            Stack(GatewaySettings(api_key=[browsing.KEY])) as stack,
            browsing.ui_for(stack.url, program=self.program) as ui,
            sync_playwright() as playwright,
        ):
            engine = stack.add("smol", profile(self.chat), says=["Grey"])
            page = browsing.launch(playwright).new_page()
            page.goto(ui.page)
            page.get_by_label("API key").fill(browsing.KEY)
            page.get_by_label("Remember on this device").check()
            button(page, "Use this key").click()
            expect(browsing.picker(page)).to_have_value("smol")
            engine.fail_after = 1
            send(page, "Unwanted")
            engine.fail_after = None
            page.get_by_role("listitem").first.hover()
            button(page, "Delete").click()

            browsing.set_up(page, System_prompt="Be brief.", Temperature="0.25")
            browsing.choose_files(page, "Attach files", a_txt=b"Flamingo")
            expect(button(page, "Remove a.txt")).to_be_visible()
            send(page, "Which colour?")
            engine.will_say("<think>Private.</think>Pink 🦩")
            button(turns(page).last, "Retry").click()
            expect(turns(page).last).to_contain_text("Pink 🦩")
            expect(button(page, "Send")).to_be_visible()
            page.get_by_role("listitem").first.hover()
            button(page, "Rename").click()
            page.keyboard.type("Birds\n")
            box(page).fill("A draft")
            (self.folder / "export.json").write_bytes(browsing.download(page, "Export") + b"\n")
            self.save_storage(page)

    def save_storage(self, page):
        (stored,) = page.context.storage_state(indexed_db=True)["origins"]
        del stored["origin"]
        self.save("browser.json", stored)


def _about_response(response_id, model="m"):
    following = {"model": model, "input": "More", "previous_response_id": response_id}
    return [[f"{RESPONSES}/{response_id}", None], [f"{RESPONSES}/input_tokens", following]]


def _answered(api, questions):
    return [{"path": path, "body": body, "reply": ask(api, path, body)} for path, body in questions]


def _in_lines(content, depth=2):
    """JSON with a line for each entry of the outer levels, so that a file is short and legible."""
    text = json.dumps(content, ensure_ascii=False)
    if not depth or len(text) < 100 or not isinstance(content, dict | list):
        return text
    indent = "  " * (2 - depth)
    if isinstance(content, list):
        entries = [_in_lines(each, depth - 1) for each in content]
    else:
        entries = [
            f"{json.dumps(key)}: {_in_lines(each, depth - 1)}" for key, each in content.items()
        ]
    lines = ",\n".join(f"{indent}  {entry}" for entry in entries)
    return f"{text[0]}\n{lines}\n{indent}{text[-1]}"


def main(commit):
    os.environ["CORRAL_URL"] = f"127.0.0.1:{free_port()}"  # No gateway checks the keys' models.
    with tempfile.TemporaryDirectory() as scratch:
        recorder = Recorder(commit, Path(scratch))
        recorder.add_first_keys()
        recorder.add_key("admin", "--admin", "--expires=2999-01-01")
        recorder.add_key("monitor", "--monitor")
        recorder.save_interface()
        recorder.save_bench()
        recorder.save_redis(recorder.add_newer_things_to_redis)
        recorder.save_database(recorder.add_battle)
        recorder.save_browser()
        if (recorder.folder / "cluster.yaml").exists():
            recorder.save_serve_config()


if __name__ == "__main__":
    main(*sys.argv[1:])
