"""The manual's examples run, and its commands and links lead somewhere."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from corral import vllm_flags
from corral.cli import app
from corral.deploy.cluster_file import read_cluster_file
from corral.gateway.accounts.keyring import Keyring
from corral.settings import GatewaySettings
from harness.oidc import OidcProvider, sign_in
from harness.processes import Process, call, free_port
from harness.programs import ROOT
from tests.support import models

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMANDS = typer.main.get_command(app).commands
# The others start servers, which their own tests do.
RUNS_AND_ENDS = ("corral bench", "corral choose", "corral count", "corral inspect", "corral key")
# Its commands build on one another, so one test follows them in order.
WALK_THROUGH = "team.md"
ARENA = "arena.md"  # It needs two chat models.
SPEECH = "speech.md"  # test_speech.py runs its examples.
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def shell_lines(page):
    return "".join(blocks(page, "bash")).replace("\\\n", "").splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in (ARENA, SPEECH)]
)
def test_python_examples_run(page, granite):
    """A page's examples go on from one another, with the README's client."""
    client = "\n".join(blocks("README.md", "python")[0].splitlines()[:3])
    source = "\n".join([client, *blocks(page, "python")])
    assert call(sys.executable, "-c", source.replace("http://127.0.0.1:8000", granite.url)).strip()


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        line
        for page in PAGES
        for line in shell_lines(page)
        if line.startswith(RUNS_AND_ENDS) and page != WALK_THROUGH
    ],
)
def test_shell_examples_run(line, granite, tmp_path):
    (tmp_path / "qna.yaml").write_text("seed_examples:\n- question: Why?\n  answer: Because.\n")
    (tmp_path / "train.jsonl").write_text('{"text": "Flamingos are pink."}\n')
    env = os.environ | {"PATH": PATH}
    if line.startswith(("corral bench", "corral choose")):
        # A load test at its real size would take minutes.
        env |= {"CORRAL_URL": granite.url, "CORRAL_MODEL": granite.model, "CORRAL_CHATS": "1"}
        env |= {"CORRAL_MAX_TOKENS": "2", "CORRAL_PROMPT_WORDS": "2"}
    if line.startswith("corral key"):
        env |= {"CORRAL_URL": granite.url}
    done = subprocess.run(line, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout or list(tmp_path.glob("*.json"))


def test_the_arenas_example_runs(stack):
    for name in ("first", "second"):
        stack.add(name, models.profile(models.SMOL))
    source = blocks(ARENA, "python")[0].replace("http://127.0.0.1:8000", stack.url)
    printed = call(sys.executable, "-c", source)
    assert "b Hello there" in printed and "'wins': 1" in printed


@pytest.mark.slow
def test_the_counting_example_runs(granite):
    example = blocks("counting.md", "bash")[0].replace("http://127.0.0.1:8000", granite.url)
    assert json.loads(call("sh", "-c", example))["results"][0]["fits"]


@pytest.mark.full
@pytest.mark.slow
def test_the_walk_through_works_on_one_machine(tmp_path):
    """Steps 2 to 8, on the synthetic engine. That cannot embed, so the `curl` is left out."""
    first_file, further_model, people, _ = blocks(WALK_THROUGH, "yaml")
    _, start, status, keys, ask, ask_further, usage, revoke, _, costs, *_ = blocks(
        WALK_THROUGH, "bash"
    )
    port = free_port()
    env = {"PATH": PATH, "XDG_DATA_HOME": str(tmp_path), "CORRAL_URL": f"http://127.0.0.1:{port}"}
    env |= {"CORRAL_PORT": str(port), "CORRAL_ENGINE": "synthetic", "CORRAL_MAX_TOKENS": "2"}
    export = status.splitlines()[0]

    def shell(*lines):
        variables = [f"{name}={value}" for name, value in env.items()]
        return call("env", *variables, "sh", "-ec", "\n".join(lines), cwd=tmp_path)

    (tmp_path / "team.yaml").write_text(first_file)
    *preparation, serve = start.splitlines()
    shell(*preparation)
    with Process(*serve.split()[1:], "--no-ui", env=env, cwd=tmp_path) as server:
        ready = blocks(WALK_THROUGH, "text")[0].replace("8000", str(port))
        server.wait_for(re.escape(ready))
        assert "on demand" in shell(status)
        assert "support" in shell(export, keys)
        assert "one" in shell(export, ask.splitlines()[0])
        (tmp_path / "team.yaml").write_text(first_file + further_model)
        server.wait_for("Applied team.yaml")
        assert "one" in shell(export, ask_further)
        assert re.search(r"support +chat +1 ", shell(export, usage))
        shell(export, revoke)
    assert "search" not in (tmp_path / "keys.yaml").read_text()

    with OidcProvider(env["CORRAL_URL"]) as provider:
        people = people.replace("https://id.example.com", provider.section["issuer"])
        (tmp_path / "team.yaml").write_text(first_file + further_model + people)
        with Process(*serve.split()[1:], "--no-ui", env=env | provider.env, cwd=tmp_path) as server:
            server.wait_for("is ready")
            provider.add("lee")
            browser, _ = sign_in(env["CORRAL_URL"], "lee")
            body = {"model": "small", "prompt": "Hi", "max_tokens": 250}
            browser.post("/v1/completions", json=body).raise_for_status()
            assert re.search(r"lee@example.com +staff +1 .* 0.0001", shell(export, costs))


@pytest.mark.parametrize("page", PAGES)
def test_every_command_exists_with_its_flags(page):
    spans = re.findall(r"`(corral [^`]+)`", PAGES[page].read_text())
    for line in [*shell_lines(page), *spans]:
        if found := re.search(r"\bcorral (\w+)([^&>#]*)", line):
            known = {flag for param in COMMANDS[found[1]].params for flag in param.opts}
            assert {word for word in shlex.split(found[2]) if word.startswith("--")} <= known, line


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"`[^`\n]+`", "", PAGES[page].read_text())
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_example_files_are_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "secret")
    monkeypatch.setenv("REDIS_URL", "redis://127.0.0.1:1")
    pages = {"cluster.yaml": "deploy.md", "fleet.yaml": "fleet.md", "keys.yaml": "keys.md"}
    for name, page in pages.items():
        (tmp_path / name).write_text(*blocks(page, "yaml"))
    assert len(read_cluster_file(tmp_path / "cluster.yaml").models) == 1
    assert len(read_cluster_file(tmp_path / "fleet.yaml").models) == 3
    keyring = Keyring(GatewaySettings(keys=str(tmp_path / "keys.yaml")))
    assert asyncio.run(keyring.find(["test"]))[0].name == "support"


def test_the_files_for_newcomers_are_valid(tmp_path):
    as_in_ollama, _, as_in_litellm = blocks("migrating.md", "yaml")
    first_file, further_model, people, open_gateway = blocks(WALK_THROUGH, "yaml")
    last_file = open_gateway + first_file[first_file.index("ui:") :] + further_model + people
    files = [(as_in_ollama, 2), (as_in_litellm, 2), (last_file, 3)]
    for page, count in (("people.md", 1), ("routes.md", 3), ("providers.md", 1)):
        files.append((blocks(page, "yaml")[0], count))
    for text, count in files:
        (tmp_path / "file.yaml").write_text(text)
        assert len(read_cluster_file(tmp_path / "file.yaml").models) == count


def test_vllms_flags_are_taken_or_answered_as_the_manual_says():
    text = PAGES["migrating.md"].read_text()
    taken, answered = re.search(r"work as they are:(.*?)\n\n(.*?)###", text, re.DOTALL).groups()
    known = {flag for param in COMMANDS["serve"].params for flag in param.opts}
    assert set(re.findall(r"`(--[\w-]+)", taken)) <= known
    theirs = re.findall(r"`--([\w-]+)", "".join(re.findall(r"^\|[^|]*", answered, re.MULTILINE)))
    advised = {*vllm_flags.ENGINE_ARGS, *vllm_flags.OTHERWISE}
    assert theirs and {flag.replace("-", "_") for flag in theirs} <= advised
