import contextlib
import shutil

import pytest

from corral.model.weights import fetch_weights
from harness.servers import llama_server, vllm_serve
from tests.support import models
from tests.support.scripted import real_worker
from tests.support.tiers import repeats

# llama.cpp is a gigabyte to install, so its cases exist only where it is.
REMOTE = ["remote-vllm", *(["remote-llama"] if shutil.which("llama-server") else [])]


def pytest_collection_modifyitems(items):
    """Leave out the cases that mean nothing on an engine, or would need a server of their own."""

    def applies(item):
        if "/conformance/" not in item.nodeid:
            return True
        if item.callspec.params["engine"] in REMOTE:
            return item.path.name not in ("test_embeddings.py", "test_rerank.py")
        return item.path.name != "test_remote.py"

    items[:] = filter(applies, items)


@pytest.fixture(scope="package", params=["hf", *repeats("vllm", *REMOTE)])
def engine(request):
    return request.param


@pytest.fixture(scope="package")
def api(engine, tmp_path_factory):
    """SmolLM2, whose tokenizer now names another EOS than its end of turn."""
    folder = tmp_path_factory.mktemp("smol")
    fetch_weights(models.checkpoint(models.SMOL))
    for path in models.checkpoint(models.SMOL).folder.iterdir():
        (folder / path.name).symlink_to(path)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        models.edit_json(folder / name, eos_token="<|endoftext|>")
    models.edit_json(
        folder / "generation_config.json", eos_token_id=[0, 2] if engine == "hf" else [2, 0]
    )
    with server_of(engine, folder) as server:
        flags = (
            [f"--remote-url={server.url}"]
            if server
            else ["--max-context=1024", "--engine-arg=block_size=32"]
        )
        with real_worker(folder, *flags, engine="remote" if server else engine) as api:
            api.server, api.folder = server, folder
            yield api


def server_of(engine, folder):
    """The remote engine's server, with a context of 1024 and defaults that must never apply."""
    if engine == "remote-vllm":
        return vllm_serve(
            folder,
            *("--max-model-len=1024", "--block-size=32", "--enable-prompt-tokens-details"),
            '--override-generation-config={"repetition_penalty":2,"top_k":1,"max_new_tokens":40}',
        )
    if engine == "remote-llama":
        return llama_server(
            folder,
            *("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"),
            *("--repeat-penalty", 2, "--presence-penalty", 2, "--top-k", 1, "--mirostat", 2),
            matrices="F32",
            context=1024,
        )
    return contextlib.nullcontext()


@pytest.fixture(scope="package")
def embedder(engine):
    with real_worker(models.MINILM, engine=engine) as api:
        yield api
