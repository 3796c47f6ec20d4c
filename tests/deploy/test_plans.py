"""What `corral serve` makes of its flags and of a cluster file, before it starts any worker."""

import asyncio
from types import SimpleNamespace

import pytest
import typer
import yaml

from corral.cli import app
from corral.deploy import declarations
from corral.deploy.cluster_file import read_cluster_file
from corral.deploy.local.launch import Imports
from corral.deploy.local.plans import Planner
from corral.deploy.serve_config import applications
from corral.errors import SetupError
from corral.settings import EngineSettings

REMOTE = {"model": "./a", "engine": "remote", "remote_url": "http://127.0.0.1:1", "cpus": 2}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans a file's models, and counts how often one is read instead of reading it."""

    async def describe(arguments, env):
        plan.reads += 1
        kind = "embedding" if arguments[-1].endswith("embedder") else "generation"
        return SimpleNamespace(profile=SimpleNamespace(kind=kind, sources={}))

    def plan(*sections, running=(), **flags):
        (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"models": list(sections)}))
        plan.cluster = read_cluster_file(tmp_path / "fleet.yaml")
        running = {each.name: each for each in running}
        plans, _ = asyncio.run(Planner(flags).plan(plan.cluster.models, None, running))
        return plans

    plan.reads = 0
    monkeypatch.setattr(declarations, "_describe", describe)
    return plan


def test_flags_fill_in_what_a_model_leaves_out_but_a_remote_engine_gets_none_for_loading(plan):
    local = [{"model": "./b", "device": "cpu"}, {"model": "./c", "dtype": "float32"}]
    remote, first, second = (each.launches[0] for each in plan(REMOTE, *local, dtype="bfloat16"))
    assert [each.settings.engine.dtype for each in (first, second)] == ["bfloat16", "float32"]
    assert first.threads and not remote.threads
    assert remote.settings.engine == EngineSettings("remote", REMOTE["remote_url"])
    assert "--threads=2" not in applications(plan.cluster)[2]["args"]["flags"]


def test_the_standby_process_imports_what_the_models_need_and_trusts_only_if_all_do(plan):
    def imports(*sections):
        each = [each.launches[0].imports for each in plan(*sections)]
        return Imports.covering(filter(None, each))

    chat, embedder = {"model": "./b"}, {"model": "./embedder"}
    trusted = embedder | {"trust_remote_code": True}
    assert imports(REMOTE, {"model": "./c", "engine": "synthetic"}) is None
    assert imports(REMOTE, chat, embedder) == Imports({"generation", "pooling"}, False)
    assert imports(trusted, chat) == Imports({"generation"}, False)
    assert imports(trusted) == Imports({"pooling"}, True)


@pytest.mark.parametrize("keys", [REMOTE | {"remote_url": "a b"}, {"engine_args": {"nope": 1}}])
def test_a_model_on_demand_is_refused_before_its_first_request(plan, keys):
    with pytest.raises(SetupError, match="m cannot be served"):
        plan({"model": "./a", "name": "m", "replicas": {"min": 0, "max": 1}, **keys})


@pytest.mark.parametrize("changed", ["model/config.json", "acme/adapter_config.json", "chat.jinja"])
def test_a_model_is_read_again_only_when_one_of_its_files_has_changed(plan, tmp_path, changed):
    (tmp_path / changed).parent.mkdir(exist_ok=True)
    (tmp_path / changed).write_text("{}")
    section = {"model": "./model", "lora": {"acme": "./acme"}, "chat_template": "chat.jinja"}
    running = plan(section, running=plan(section))
    assert plan.reads == 1
    (tmp_path / changed).write_text("{ }")
    plan(section, running=running)
    assert plan.reads == 2


def test_vllms_spellings_and_any_letter_case_are_understood():
    line = "a/b --served-model-name x y --lora-modules p=1 q=2 --max-model-len 9 --dtype half"
    command = typer.main.get_command(app).commands["serve"]
    given = command.make_context("serve", [*line.split(), "--engine", "HF"]).params
    assert [list(given[name]) for name in ("model", "name", "lora")] == [
        ["a/b"],
        ["x", "y"],
        ["p=1", "q=2"],
    ]
    assert (given["max_context"], given["dtype"], given["engine"]) == (9, "float16", "hf")
