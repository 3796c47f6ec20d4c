"""`corral serve` with a cluster file: saving it, and models that load on demand."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.adapters import make_adapter
from harness.cluster import ready, recited
from harness.processes import Process, run, wait_until
from tests.support import models
from tests.support.fleets import (
    ON_DEMAND,
    FleetApi,
    check_scaling_from_zero,
    damaged_model,
    models_of_a_team,
)
from tests.support.forks import Forked
from tests.support.serving import Served, served_file, write

pytestmark = pytest.mark.slow

SYNTHETIC = {"model": models.SMOL, "name": "m", "engine": "synthetic"}
LASTING = ON_DEMAND | {"downscale_seconds": 600}


def test_one_file_serves_a_model_two_adapters_and_an_embedder_from_zero(tmp_path):
    with served_file(tmp_path, *models_of_a_team(tmp_path)) as api:
        assert "with chat, gpt-4o, acme, zenith, embed\n" in api.process.output
        assert FleetApi(api.url, key="wrong").http.get("/v1/models").status_code == 401
        (standby,) = wait_until(api.standbys)
        check_scaling_from_zero(api)
        wait_until(lambda: not standby.is_running())  # It has become one of the workers.
        assert api.client.models.retrieve("acme").parent == "chat"
        assert "in the cluster file" in api.http.delete("/v1/models/acme").text


@pytest.mark.full
def test_the_standby_process_follows_the_file_and_ends_with_a_killed_serve(tiny, tmp_path):
    section = {"model": str(tiny), "name": "m", "engine": "hf", "replicas": LASTING}
    write(path := tmp_path / "fleet.yaml", [section], standby=False)
    with Process("serve", path, "--port=0", "--no-ui", env={"TEAM_KEY": "unused"}) as process:
        api = Served(process, path)
        cold = api.complete("Hi", max_tokens=8).choices[0].text
        assert not api.standbys()

        api.save(section | {"name": "woken"})
        process.wait_for(r"A process of \d+ MB stands by")
        (first,) = api.standbys()
        api.model = "woken"
        assert api.complete("Hi", max_tokens=8).choices[0].text == cold
        wait_until(lambda: len(api.standbys()) == 2)
        (second,) = set(api.standbys()) - {first}

        api.save(section | {"name": "woken", "replicas": 1})
        wait_until(lambda: not second.is_running())
        assert api.standbys() == [first]

        api.save(section | {"name": "woken"})
        wait_until(lambda: len(api.standbys()) == 2)
        family = api.standbys()
        process.popen.kill()
        wait_until(lambda: not any(map(_is_alive, family)))


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_saving_changes_the_fleet_with_no_failed_request(tmp_path):
    make_adapter(tmp_path / "acme", models.SMOL)
    with served_file(tmp_path, SYNTHETIC) as api, api.under_load():
        first = api.worker_ids()
        tuned = SYNTHETIC | {"lora": {"acme": "./acme"}}
        api.save(tuned, SYNTHETIC | {"name": "extra"})
        assert api.names() == ["acme", "extra", "m"] and api.worker_ids() == first

        command = api.process.wait_for(r"Add a worker: corral (.*)")[1].replace(
            "MODEL", models.SMOL
        )
        with Process(*command.split(), "--name=m", "--engine=synthetic", program=Forked) as joined:
            (joined_id,) = ready(api, joined)
            asked = {"model": "acme", "prompt": "Hi", "max_tokens": 1}
            wait_until(
                lambda: api.post("/v1/completions", **asked).headers["x-corral-worker"] == joined_id
            )

        updated = SYNTHETIC | {"chat_template": "chatml"}
        api.save(updated)
        second = wait_until(lambda: api.worker_ids().isdisjoint(first) and api.worker_ids())
        wait_until(lambda: [m["id"] for m in api.http.get("/status").json()["models"]] == ["m"])

        assert "fleet.yaml, line 2: not valid YAML" in api.save(text="models:\n\t- a")
        assert "gone is not a folder" in api.save(updated | {"model": "./gone"})
        unloadable = SYNTHETIC | {"name": "bad", "quantize": "int8"}
        assert "bad failed to load: --quantize is for" in api.save(updated, unloadable)
        assert api.names() == ["m"] and api.worker_ids() == second
        wait_until(lambda: "refused: bad failed to load" in str(api.file_errors()))
        assert "\ncorral_cluster_file_errors 1.0" in api.http.get("/metrics").text
        shown = run("status", f"--url={api.url}", "--api-key=unused").stdout
        assert "The last save of the cluster file was refused" in shown
        api.save(updated)
        wait_until(lambda: not api.file_errors())


def test_at_the_start_a_broken_model_does_not_stop_the_others(tmp_path):
    unreadable = SYNTHETIC | {"model": "./late", "name": "late"}
    unloadable = SYNTHETIC | {"name": "bad", "quantize": "int8"}
    with served_file(tmp_path, unreadable, unloadable, SYNTHETIC) as api:
        assert "/v1 with m\n" in api.process.output
        assert api.say(max_tokens=5)[0] == recited(5)
        errors = wait_until(lambda: api.file_errors()[1:] and api.file_errors())
        assert errors[0].startswith("bad has never loaded: --quantize is for")
        assert errors[1].startswith("late cannot be served")
        wait_until(lambda: "bad failed to load: --quantize" in api.http.get("/status").text)

        # Neither holds up a change of the others.
        assert "Applied" in api.save(unreadable, unloadable, SYNTHETIC | {"name": ["m", "more"]})
        (tmp_path / "late").symlink_to(damaged_model(tmp_path))
        api.save(unreadable, SYNTHETIC)
        wait_until(lambda: api.names() == ["late", "m"] and not api.file_errors())


@pytest.mark.full
def test_models_that_were_left_out_are_read_again_and_no_others(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    good = SYNTHETIC | {"chat_template": "chat.jinja"}
    late = SYNTHETIC | {"model": "./late", "name": "late"}
    with served_file(tmp_path, good, late, late | {"name": "bad", "quantize": "int8"}) as api:
        workers = api.worker_ids()
        template.write_text("Changed: {{ messages[0].content }}")
        (tmp_path / "late").symlink_to(damaged_model(tmp_path))
        wait_until(lambda: api.names() == ["late", "m"] and len(api.file_errors()) == 1, 200)
        assert api.file_errors()[0].startswith("bad has never loaded")
        assert api.worker_ids() == workers


def test_models_on_the_command_line_start_together_or_not_at_all():
    flags = "--engine=synthetic", "--port=0", "--no-ui"
    with Process("serve", models.SMOL, "./typo", *flags, program=Forked) as process:
        assert process.popen.wait(120) == 2 and "typo is not a folder" in process.output


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"model": "./gone"}, "m cannot be served"), ({"quantize": "int8"}, "m failed to load")],
)
def test_with_no_model_that_works_it_does_not_start(tmp_path, keys, words):
    write(path := tmp_path / "fleet.yaml", [SYNTHETIC | keys])
    flags = "--port=0", "--no-ui"
    with Process("serve", path, *flags, env={"TEAM_KEY": "k"}, program=Forked) as process:
        assert process.popen.wait(120) == 2 and words in process.output


def test_without_room_for_both_the_old_worker_stops_first_and_requests_wait(tmp_path):
    with served_file(tmp_path, SYNTHETIC, max_memory="300MB") as api:
        with api.under_load():
            first = api.worker_ids()
            changed = SYNTHETIC | {"name": ["first", "m"], "chat_template": "chatml"}
            log = api.save(changed, max_memory="300MB")
            assert "m must finish and stop first" in log and api.worker_ids("first") - first
        assert "the limit is 0.3 GB" in api.save(SYNTHETIC | {"replicas": 2}, max_memory="300MB")
        assert "failed to load" in api.save(SYNTHETIC | {"quantize": "int8"}, max_memory="300MB")
        assert api.say(max_tokens=5)[0] == recited(5)


def test_the_longest_idle_model_makes_room_and_a_busy_one_keeps_its_turn(tmp_path):
    sections = [SYNTHETIC | {"name": name, "replicas": LASTING} for name in "abc"]
    with served_file(tmp_path, *sections, max_memory="500MB") as api, ThreadPoolExecutor() as pool:

        def loaded():
            return {worker["model"] for worker in api.workers()}

        def stream(name):
            return api.client.completions.create(
                model=name, prompt="Hi", max_tokens=8000, stream=True
            )

        list(pool.map(api.text, "ab"))
        api.text("a")
        api.text("c")
        assert loaded() == {"a", "c"}

        with stream("a") as older, stream("c") as newer:
            kept, waiting = api.worker_ids("a"), pool.submit(api.text, "b")
            for _ in range(200):
                next(older), next(newer)
            assert loaded() == {"a", "c"} and not waiting.done()
            newer.close()
            assert waiting.result() and loaded() == {"a", "b"} and api.worker_ids("a") == kept


@pytest.mark.full
def test_models_that_are_always_in_use_take_turns_and_no_request_fails(tmp_path):
    sections = [SYNTHETIC | {"name": name, "replicas": LASTING} for name in "ab"]
    with served_file(tmp_path, *sections, max_memory="300MB") as api, ThreadPoolExecutor() as pool:
        served_by, done = [], threading.Event()

        def keep_asking(name):
            while not done.wait(0.3):
                reply = api.post("/v1/completions", model=name, prompt="Hi", max_tokens=3)
                assert reply.is_success, reply.text
                served_by.append(reply.headers["x-corral-worker"])

        clients = [pool.submit(keep_asking, name) for name in "ab"]
        try:
            wait_until(lambda: len(set(served_by)) >= 3, 300)
        finally:
            done.set()
        for client in clients:
            client.result()
        first, second, *_ = Counter(served_by).values()
        assert min(first, second) > 10


def test_a_failed_load_gives_every_waiting_request_its_error_and_is_not_repeated(tmp_path):
    section = {"model": str(damaged_model(tmp_path)), "name": "m", "replicas": ON_DEMAND}
    with served_file(tmp_path, section) as api, ThreadPoolExecutor() as pool:

        def refusal(stream):
            return api.refusal("/v1/completions", 503, prompt="Hi", stream=stream)["message"]

        (message,) = {*pool.map(refusal, [False] * 3), refusal(stream=True)}
        assert message.startswith("m failed to load: ") and "model.safetensors" in message
        assert str(tmp_path) not in message
        assert api.http.get("/status").json()["models"][0]["error"] == message
        api.save(section | {"engine": "synthetic"})
        assert api.process.output.count("Reading ") == 1
        assert api.say(max_tokens=5)[0] == recited(5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--name=x"], "--name belongs to one model"),
        (["a/b"], "A cluster file goes alone"),
        (["--max-memory=lots"], "is not a size"),
        (["--tensor-parallel-size", "2"], "--engine-arg tensor_parallel_size=VALUE"),
        (["--tool-call-parser=hermes"], "Leave it out"),
        ([], "the variable TEAM_KEY, which is not set"),
    ],
)
def test_a_wrong_command_is_refused(tmp_path, flags, words):
    write(path := tmp_path / "fleet.yaml", [SYNTHETIC])
    with Process("serve", path, *flags, program=Forked) as process:
        assert process.popen.wait(60) == 2 and words in process.output


def test_check_reads_the_file_its_keys_and_its_models_and_starts_nothing(tmp_path):
    def check(text):
        (tmp_path / "fleet.yaml").write_text(text)
        return run("serve", "fleet.yaml", "--check", cwd=tmp_path)

    valid = f"models:\n  - {{model: {models.SMOL}, name: [a, b], engine: synthetic}}\n"
    assert check(valid).stdout == "fleet.yaml is valid. It serves: a, b\n"
    too_long = check(valid.replace("}", ", max_context: 99999}"))
    assert too_long.returncode == 2 and "a cannot be served" in too_long.stderr
    assert "gone.yaml" in check(valid + "gateway: {keys: gone.yaml}\n").stderr
