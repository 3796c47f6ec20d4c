import importlib.metadata
import json
import os
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import CompletedProcess

import pexpect
import psutil
import pytest

from harness.api import served
from harness.processes import CORRAL, Process, free_port, run, wait_until
from tests.support import models
from tests.support.forks import Forked
from tests.support.tiers import repeats


def only_error(result):
    """The one message of a failed command."""
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    return message


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def hub():
    """Answers as the Hugging Face hub does for a gated model and for one that does not exist."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header(
                "X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound"
            )
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("team/gated", "is gated. Ask for access"),
        ("team/typo", "Check the spelling"),
        ("./gone", "not a folder"),
    ],
)
def test_a_model_that_cannot_be_had_gives_one_message(hub, model, words):
    assert words in only_error(run("serve", model, "--port=0", "--no-ui", env=hub))


def test_a_port_in_use_gives_one_message_and_flags_come_from_the_environment():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = str(holder.getsockname()[1])
        assert f"Port {port} on 127.0.0.1 is in use" in only_error(
            run("serve", env={"CORRAL_PORT": port})
        )


@pytest.mark.slow
def test_too_little_memory_gives_one_message(tiny, tmp_path):
    huge = shutil.copytree(tiny, tmp_path / "huge")
    models.edit_json(huge / "config.json", hidden_size=2**16, intermediate_size=2**24)
    assert "Too little memory" in only_error(run("serve", huge, "--port=0", "--no-ui"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--engine-arg=max_num_seq=2", "max_num_seqs"),
        ("--max-context=999", "256"),
        ("--device=cuda:99", "This machine has"),
        ("--chat-template=lama-3", "llama-3"),
    ],
)
def test_a_wrong_flag_gives_one_message(stack, tiny, flag, words):
    command = ["worker", tiny, "--engine=hf", "--controller", stack.controller, flag]
    with Process(*command, program=Forked) as worker:
        result = CompletedProcess(command, worker.popen.wait(200), stderr=worker.output)
    assert words in only_error(result)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, *repeats(signal.SIGKILL)], ids=["ctrl-c", "killed"])
def test_serve_restarts_a_crashed_worker_and_leaves_no_process_behind(tiny, how):
    with served(tiny) as api:
        answer, parent = api.say(max_tokens=3), psutil.Process(api.process.popen.pid)
        (before,) = api.workers()
        (child,) = parent.children()
        child.kill()
        wait_until(lambda: [worker for worker in api.workers() if worker["id"] != before["id"]])
        assert api.say(max_tokens=3) == answer

        family = parent.children(recursive=True)
        assert api.process.stop(how) == (0 if how == signal.SIGINT else -how)
        assert wait_until(lambda: all(map(gone, family)), seconds=0 if how == signal.SIGINT else 20)
        assert "Traceback" not in api.process.output


@pytest.mark.slow
def test_ctrl_c_while_loading_leaves_no_process_behind(tiny):
    with Process("serve", tiny, "--port=0", "--no-ui") as process:
        process.wait_for("Reading")
        family = psutil.Process(process.popen.pid).children(recursive=True)
        assert process.stop(signal.SIGINT) == 0
        assert family and all(map(gone, family))
        assert "Traceback" not in process.output


@pytest.mark.slow
def test_ctrl_c_ends_running_answers_with_a_clear_error():
    with served(models.SMOL) as api, ThreadPoolExecutor() as pool:
        answers = [pool.submit(api.say, stream=stream, ignore_eos=True) for stream in (False, True)]
        wait_until(lambda: api.load() == (2, 0))
        assert api.process.stop(signal.SIGINT) == 0
        assert all("shutting down" in str(answer.exception()) for answer in answers)
        assert "Traceback" not in api.process.output


def test_status_lists_models_and_workers(scripted):
    (worker,) = json.loads(run("status", "--url", scripted.url, "--json").stdout)["workers"]
    assert (worker["model"], worker["state"]) == ("smol", "ready")
    assert worker["id"] in run("status", env={"CORRAL_URL": scripted.url}).stdout


@pytest.mark.parametrize("command", ["status", "chat"])
def test_a_gateway_that_is_down_gives_one_message(command):
    assert "No gateway answers" in only_error(
        run(command, "--url", f"http://127.0.0.1:{free_port()}")
    )


@pytest.mark.parametrize("flags", [[], ["--no-stream"]])
def test_chat_prints_the_answer_alone_with_its_emoji_in_any_locale(scripted, flags):
    scripted.engine.will_say("a🦩鬱\u2028[red]z")
    env = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    result = run("chat", "--url", scripted.url, "--prompt=Hi", *flags, env=env)
    assert (result.returncode, result.stdout, result.stderr) == (0, "a🦩鬱\u2028[red]z\n", "")


def test_chat_has_line_editing_and_history_and_ctrl_c_stops_one_answer(scripted):
    engine = scripted.engine
    engine.will_say("word " * 3)
    engine.stall_after = 2
    arguments, env = [*CORRAL[1:], "chat", "--url", scripted.url], os.environ | {"TERM": "xterm"}
    with pexpect.spawn(
        sys.executable, arguments, encoding="utf-8", env=env, timeout=30
    ) as terminal:
        terminal.expect(">")
        terminal.send("ello\x01H\r")  # Ctrl-A goes to the start of the line.
        terminal.expect("word word")
        terminal.sendintr()
        terminal.expect(">")
        wait_until(lambda: scripted.load() == (0, 0))
        engine.reset()
        terminal.send("\x1b[A\r")  # The up arrow.
        terminal.expect("Hello there")
        terminal.expect(">")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    turns = [("user", "Hello"), ("assistant", "word word"), ("user", "Hello")]
    assert engine.submits[-1].prompt_ids == models.chat_ids(
        models.SMOL, [{"role": r, "content": c} for r, c in turns]
    )
    assert terminal.exitstatus == 0


def test_the_version_is_that_of_the_installed_package():
    assert run("--version").stdout == f"corral {importlib.metadata.version('corral')}\n"
