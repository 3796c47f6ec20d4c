"""Other people's text stays text, in a terminal and in a spreadsheet."""

import json
import logging
import re

import pexpect
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from corral.cli import app, printing, terminal
from harness.processes import CORRAL, Process, run
from tests.support import models
from tests.support.scripted import Stack

SEQUENCES = "\x1b]0;title\x07\x9b2J\x7f\r"
SPELT = r"\x1b]0;title\x07\x9b2J\x7f\x0d"
NAME = f"=m{SEQUENCES}."
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture(scope="module")
def server():
    with Stack() as stack:
        stack.add(NAME, models.profile(models.SMOL), says=[f"a{SEQUENCES}\tb\nc"])
        stack.ok("/v1/completions", model=NAME, prompt="Hi", max_tokens=1)
        yield stack


@pytest.fixture
def command(server, tmp_path, monkeypatch):
    """Run a command in this process, and return all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("corral.cli.flags.set_up_logging", lambda **_: None)
    (tmp_path / "a.json").write_text(json.dumps({"text": "Hi", SEQUENCES: 1}))
    return lambda *arguments: CliRunner().invoke(app, [*arguments, f"--url={server.url}"])


def test_an_answer_is_harmless_in_a_terminal_and_exact_in_a_pipe(server):
    arguments = [*CORRAL[1:], "chat", f"--url={server.url}", "--prompt=Hi"]
    with pexpect.spawn(CORRAL[0], arguments, encoding="utf-8", timeout=120) as shown:
        assert shown.read() == f"a{SPELT}\tb\r\nc\r\n"
    # Reading text, `run` turns the carriage return into a line break.
    assert run(*arguments[3:]).stdout == f"a{SEQUENCES[:-1]}\n\tb\nc\n"


def test_an_error_is_harmless(server):
    said = run("count", f"--url={server.url}", f"absent{SEQUENCES}.txt").stderr
    assert SPELT in said and not CONTROL.search(said)


@pytest.mark.parametrize(
    "arguments",
    [
        ["count", "a.json"],
        ["status"],
        ["usage"],
        ["choose", "Hi", f"a{SEQUENCES}a", f"b{SEQUENCES}b"],
        ["batch", "a.json", "--output=out.csv"],
        ["bench", "--chats=1", "--turns=1"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_spells_out_control_characters(command, arguments):
    output = command(*arguments).output
    assert r"\x1b" in output and not CONTROL.search(output)


@pytest.mark.parametrize("arguments", [["count", "a.json"], ["status"], ["usage"]])
def test_json_is_harmless_and_loses_nothing(command, arguments):
    output = command(*arguments, "--json").stdout
    assert not CONTROL.search(output) and json.dumps(NAME) in json.dumps(json.loads(output))


@given(st.text(st.characters(max_codepoint=0xA0) | st.just("\ud800")))
def test_any_text_comes_back_from_its_json(text):
    written = printing.as_json(text).encode().decode()
    assert json.loads(written) == text and not CONTROL.search(written)


def test_usage_as_csv_holds_no_formula(command):
    row = command("usage", "--csv", "--by=model").stdout_bytes.decode().split("\n")[1]
    assert row.startswith(f""""'{NAME}",""")


def test_the_text_log_is_harmless():
    error = ValueError(SEQUENCES)
    record = logging.makeLogRecord(
        {"msg": SEQUENCES, "fields": {"model": NAME}, "exc_info": (ValueError, error, None)}
    )
    line = terminal._TextFormatter().format(record)
    assert line == f"{SPELT} model={json.dumps(NAME)}\nValueError: {SPELT}"


def test_a_line_of_the_log_begins_with_its_date():
    with Process("controller", "--port=0") as controller:
        assert controller.wait_for(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO ").start() == 0
