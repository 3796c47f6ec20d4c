"""GGUF files, served through a `llama-server` that Corral starts."""

import contextlib

import httpx
import psutil
import pytest

from corral.model.weights import fetch_weights
from harness.api import Api
from harness.gguf_files import write_gguf
from harness.processes import Process, wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.fleets import ON_DEMAND
from tests.support.forks import Forked
from tests.support.gguf_models import (
    HAS_LLAMA_CPP,
    servers_under,
    stand_in_program,
    vocabulary_file,
)
from tests.support.hub import MODEL, Hub
from tests.support.serving import served_file

QUESTION = [user("Count from 1 to 30, with commas.")]


def family_of(process):
    return psutil.Process(process.popen.pid).children(recursive=True)


def servers_of(process):
    return servers_under(process.popen.pid)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_gateway_counts_with_a_file_under_its_name():
    flags = ["--tokenizer", vocabulary_file(models.SMOL), "--port=0"]
    with Process("gateway", *flags, program=Forked) as gateway:
        api = Api(gateway.wait_for(r"listens at (\S+)/v1")[1], "model")
        (result,) = api.ok("/tokenlen", inputs=[QUESTION])["results"]
        assert result["count"] == len(models.chat_ids(models.SMOL, QUESTION))


def test_the_server_has_no_key_on_its_command_line_and_ends_with_a_killed_worker(
    tiny, tmp_path, monkeypatch
):
    stand_in_program(tmp_path, monkeypatch, "sleep 600; exit")
    monkeypatch.setenv("LLAMA_ARG_TOOLS", "all")
    path = write_gguf(tiny, tmp_path / "a.gguf")
    with Process("worker", path, "--controller=http://127.0.0.1:1", program=Forked) as worker:
        (server,) = wait_until(lambda: [each for each in family_of(worker) if each.children()])
        variables = {name for name in server.environ() if name.startswith("LLAMA_")}
        assert variables == {"LLAMA_API_KEY"}
        assert server.environ()["LLAMA_API_KEY"] not in " ".join(server.cmdline())
        family = family_of(worker)
        worker.popen.kill()
        wait_until(lambda: not any(map(is_alive, family)))


if HAS_LLAMA_CPP:

    @pytest.mark.slow
    def test_a_file_answers_as_its_absent_checkpoint_and_survives_its_server(tmp_path):
        fetch_weights(models.checkpoint(models.SMOL))
        path = write_gguf(models.SMOL, tmp_path / "smol.gguf", "F32")
        prompt = models.chat_ids(models.SMOL, QUESTION)
        ids = models.reference_ids(models.SMOL, prompt, 40)
        expected = models.reference_tokenizer(models.SMOL).decode(ids, skip_special_tokens=True)
        env = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        with Process("serve", path, "--port=0", "--no-ui", "--threads=1", env=env) as serve:
            api = Api(serve.wait_for(r"ready at (\S+)/v1")[1], "smol")
            reply = api.chat(QUESTION, max_tokens=40)
            assert reply.choices[0].message.content == expected
            assert reply.usage.prompt_tokens == len(prompt)
            assert str(tmp_path) not in api.http.get("/status").text

            (server,) = servers_of(serve)
            (address,) = {each.laddr for each in server.net_connections()}
            assert address.ip == "127.0.0.1"
            with httpx.Client(base_url=f"http://127.0.0.1:{address.port}", trust_env=False) as http:
                assert http.post("/completion", json={"prompt": "a"}).status_code == 401
                assert str(tmp_path) not in http.get("/v1/models").text

            stream = api.chat(QUESTION, stream=True, max_tokens=40)
            chunks = [next(stream) for _ in range(3)]
            server.kill()
            chunks += stream
            assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected

            (second,) = servers_of(serve)
            second.parent().kill()
            wait_until(lambda: not is_alive(second) and servers_of(serve) and api.workers())
            assert api.say(QUESTION, max_tokens=40)[0] == expected

            family = family_of(serve)
            serve.popen.kill()
            wait_until(lambda: not any(map(is_alive, family)))

    @pytest.mark.full
    @pytest.mark.slow
    def test_files_load_on_demand_from_a_folder_and_split_from_the_hub(tiny, tmp_path):
        (repository := tmp_path / "repository").mkdir()
        write_gguf(tiny, repository / "tiny-F16.gguf", "F16", tensors_per_file=8)
        path = write_gguf(tiny, tmp_path / "m.gguf", "F16")
        on_hub = f"{MODEL}:F16"
        sections = [
            {"model": "m.gguf", "replicas": ON_DEMAND, "engine_args": {"flash_attn": False}},
            {"model": on_hub, "replicas": ON_DEMAND},
        ]
        with Hub(tmp_path / "cache") as hub:
            hub.commit(repository)
            with served_file(tmp_path, *sections, env=hub.env) as api:
                assert sorted(api.names()) == ["m", on_hub]
                assert not servers_of(api.process) and not list(hub.cache.rglob("*.gguf"))
                assert not api.standbys()
                greedy = {"prompt": "Hi", "max_tokens": 8, "temperature": 0}
                replies = [api.ok("/v1/completions", model=name, **greedy) for name in api.names()]
                assert replies[0]["choices"] == replies[1]["choices"]
                wait_until(lambda: not servers_of(api.process))

                path.write_bytes(path.read_bytes()[:-100])
                refusal = api.refusal("/v1/completions", 503, prompt="Hi")["message"]
                assert "m.gguf is damaged" in refusal and str(tmp_path) not in refusal
                assert api.text(on_hub)
