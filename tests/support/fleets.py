"""What the tests of a cluster file share, under `corral serve` and on Ray."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from harness.adapters import make_adapter
from harness.api import Api
from harness.chaos import stream_many
from harness.processes import wait_until
from tests.support import models

ON_DEMAND = {"min": 0, "max": 1, "downscale_seconds": 3}


class FleetApi(Api):
    def names(self):
        return [model.id for model in self.client.models.list()]

    def worker_ids(self, model="m"):
        return {worker["id"] for worker in self.workers() if worker["model"] == model}

    def all_workers(self):
        return self.http.get("/status").json()["workers"]

    def text(self, model):
        reply = self.ok("/v1/completions", model=model, prompt="Hi", max_tokens=3)
        return reply["choices"][0]["text"]

    @contextlib.contextmanager
    def under_load(self, clients=4):
        outcomes, done = [], threading.Event()
        load = stream_many(self.url, 200, clients, keep_going=lambda number: not done.is_set())
        thread = threading.Thread(target=lambda: outcomes.append(asyncio.run(load)))
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        assert outcomes[0].keys() == {"whole"}, outcomes


def models_of_a_team(folder):
    """A chat model with two adapters and an embedding model, for a cluster file in the folder."""
    for seed, name in enumerate(["acme", "zenith"]):
        make_adapter(folder / name, models.SMOL, seed=seed)
    adapters = {"acme": str(folder / "acme"), "zenith": str(folder / "zenith")}
    common = {"engine": "HF", "replicas": ON_DEMAND}
    return [
        {"model": models.SMOL, "name": ["chat", "gpt-4o"], "lora": adapters, **common},
        {"model": models.MINILM, "name": "embed", **common},
    ]


def check_scaling_from_zero(api):
    """Those models are listed and count while unloaded, load for their requests, and unload."""
    assert {"acme", "chat", "embed", "gpt-4o", "zenith"} <= set(api.names())
    count = api.ok("/tokenize", model="acme", prompt="Once upon a time")["count"]
    assert count == 4 and api.http.get("/ready").status_code == 200
    assert not {"chat", "embed"} & {worker["model"] for worker in api.all_workers()}

    with ThreadPoolExecutor(5) as pool:
        embedded = pool.submit(api.post, "/v1/embeddings", model="embed", input="Hi")
        asked = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 8}
        replies = list(
            pool.map(
                lambda name: api.post("/v1/completions", model=name, **asked),
                ["chat", "gpt-4o", "acme", "zenith"],
            )
        )
    assert len(embedded.result().json()["data"][0]["embedding"]) == 384
    assert [reply.json()["usage"]["prompt_tokens"] for reply in replies] == [count] * 4
    chat, alias, acme, zenith = (reply.json()["choices"][0]["text"] for reply in replies)
    assert chat == alias and len({chat, acme, zenith}) == 3
    assert len({reply.headers["x-corral-worker"] for reply in replies}) == 1

    wait_until(lambda: not {"chat", "embed"} & {each["model"] for each in api.all_workers()}, 120)
    assert {"acme", "chat", "embed"} <= set(api.names())


def damaged_model(folder):
    """A model whose small files are sound, so that only loading it fails."""
    model = folder / "damaged"
    model.mkdir()
    for path in models.checkpoint(models.SMOL).folder.glob("*.json"):
        (model / path.name).symlink_to(path)
    (model / "model.safetensors").write_bytes(b"not weights")
    return model
