"""The cluster file. No Ray is started."""

import re

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from corral.deploy.capacity import shortfall
from corral.deploy.cluster_file import read_cluster_file
from corral.deploy.serve_config import applications
from corral.errors import SetupError
from harness.processes import run
from harness.programs import ROOT

DEPLOY = ROOT / "deploy"
MODEL = "models:\n  - model: a/b\n"


@pytest.fixture
def apps_of(tmp_path):
    def apps_of(text, encoding="utf-8"):
        (tmp_path / "cluster.yaml").write_text(text, encoding)
        return applications(read_cluster_file(tmp_path / "cluster.yaml"))

    return apps_of


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            MODEL + "    replcas: 2\n",
            'line 3: "replcas" is not a known key. Did you mean replicas?',
        ),
        ("models:\n  - modle: a/b\n", "line 2: .* Did you mean model?"),
        (MODEL + "    replicas: {min: 1, maxi: 2}\n", "line 3: .* Did you mean max?"),
        (MODEL + "gateway:\n  max_inptus: 5\n", "line 4: .* Did you mean max_inputs?"),
        (
            MODEL + "    replicas: 0\n",
            "line 3: replicas should be greater than or equal to 1; it is 0",
        ),
        (MODEL + "    replicas: {min: 3, max: 2}\n", "line 3: replicas has a min of 3"),
        (MODEL + "    engine: vlm\n", "line 3: engine should be .*'vllm'"),
        (MODEL + "    gpus: 1.5\n", "line 2: .* whole number"),
        (MODEL + "    cpus: 1\n    cpus: 2\n", "line 4: cpus is given twice"),
        (MODEL + "  - model: a/b\n", "two models named a/b"),
        (MODEL + "gateway: {api_key: hunter2}\n", "line 3: api_key is a secret"),
        (MODEL + "redis: redis://:hunter2@host\n", "line 3: redis is a secret"),
        (MODEL + "redis: redis://host?password=hunter2\n", "line 3: redis is a secret"),
        (MODEL + "    gpus: 2\n    engine_args: {pipeline_parallel_size: 4}\n", "do not divide"),
        (MODEL + "database: postgresql://ann:hunter2@host/db\n", "line 3: database is a secret"),
        (MODEL + "database: postgresql://a@b.com:hunter2@host/db\n", "database is a secret"),
        (MODEL + "database: postgresql://ann:hunter2/host/db\n", "database is a secret"),
        (MODEL + "database: postgres:ann:hunter2@host\n", "database is not postgresql://"),
        (MODEL + "gateway:\n  database:postgresql://ann:hunter2@host\n", "should be a mapping"),
        (MODEL + "database: corral.db\n", "line 3: database is not postgresql://"),
        (MODEL + "database: none\ngateway: {database: none}\n", "both at the top and under"),
        (MODEL + "controller: {replicas: 2}\n", "needs redis"),
        (MODEL + "routes: {a: {to: b}, b: {to: a/b, fallback: a}}\n", "in a cycle, from . to . to"),
        (MODEL + "routes: {a: {to: a/c}}\n", "from a to a/c, which it does not list"),
        (MODEL + "routes: {a/b: {to: a/b}}\n", "both a route and a model named a/b"),
        (MODEL + "routes: {a: {to: {a/b: 0}}}\n", "line 3: to needs a model with a weight"),
        (MODEL + "routes: {a: {to: {a/b: 10%}}}\n", "line 3: a/b should be a valid number"),
        (MODEL + "routes: {a: {to: a/b, falback: a/b}}\n", "Did you mean fallback?"),
        (MODEL + "    provider: {url: 'https://a.b', model: c}\n", "so takes no model"),
        (MODEL + "  - provider: {url: 'https://a.b', model: c, key: hunter2}", "key is a secret"),
        (MODEL + "  - provider: {url: 'https://a.b?key=hunter2', model: c}", "with no query"),
        (MODEL + "  - provider: {url: 'https://a.b', model: c, key:hunter2}", "needs a space"),
        (MODEL + "  - name: c\n", "line 3: .* needs model, or a provider"),
        (MODEL + "sign_in: {header: X-User}\n", "has sign_in but no teams"),
        (MODEL + "teams: {ui: {member: [a@b.c]}}\n", "line 3: .* Did you mean members?"),
        (MODEL + "teams: {a: {members: [kim]}}\n", 'line 3: members has "kim", which is not an'),
        (MODEL + "teams: {a: {members: a@b.c d@b.c}}\n", "which is not an address"),
        (MODEL + "teams: {a: {members: ['*']}}\n", "which is not an address"),
        (MODEL + "teams: {a: {each: {budjet: 1/day}}}\n", "Did you mean budget?"),
        (MODEL + "teams: {a: {budget: $5/day}}\n", "line 3: budget should be an amount"),
        (
            MODEL + "teams: {a: {budget: 5/day}}\n",
            "budget for the team a, but no model has a price",
        ),
        (MODEL + "teams:\n  a:\n    models:\n", "line 5: models has no value"),
        (MODEL + "teams: {a: {members: [a@b.c]}}\ndatabase: none\n", "needs a database"),
        (MODEL + "teams: {a: {members: [a@b.c]}}\ngateway: {replicas: 2}\n", "needs a database"),
        (MODEL + "    price: {input: 0,10}\n", "line 3: 10 stands alone"),
        (MODEL + "    price: {input: -1}\n", "line 3: input should be greater than or equal"),
        (
            MODEL
            + "sign_in: {oidc: {issuer: 'https://a.b', client_id: c, client_secret: hunter2}}",
            "line 3: client_secret is a secret",
        ),
        (
            MODEL + "sign_in: {oidc: {issuer: 'http://id.example.com', client_id: c}}",
            "line 3: issuer should begin with https://",
        ),
        (MODEL + "\tcpus: 1\n", "line 3: not valid YAML"),
        (MODEL + "teams: {all: {members: [*@example.com]}}", "line 3: .* Put quotes around"),
        (MODEL + "    lora: {a/b: ./x}\n", "two models named a/b"),
        (MODEL + "    name: one, two\n", r"write several as \[one, two\]"),
        (MODEL + "    lora: [./x]\n", "line 3: lora should be a valid dictionary"),
        (MODEL + "    max_model_len: 5\n", "line 3: .* Did you mean max_context?"),
        (MODEL + "    tensor-parallel-size: 2\n", "engine_args: {tensor_parallel_size: VALUE}"),
        (MODEL + "    engine: remote\n", "needs a remote_url"),
        (MODEL + "    remote_key: hunter2\n", "line 3: remote_key is a secret"),
        (MODEL + "max_memory: lots\n", "line 3: max_memory"),
        ("ui:\N{NBSP}true\n" + MODEL, "Line 1 has a no-break space"),
        (MODEL + "max_memory: 24\n", "write a unit"),
        (MODEL + "port: 1\n", "Did you mean port under gateway?"),
        (MODEL + "    name: [a, m]\n  - {model: c/d, name: [b, m]}\n", "only for copies"),
        ("", "needs models"),
        (MODEL + "teams: {a: {members: [a@example.com], models: [*]}}\n", "Put quotes around"),
        (MODEL + "teams: {a: {members: [group: ml]}}\n", '"group:NAME", with no space'),
        (
            MODEL + "  - {name: p, provider: {url: https://h/v1/chat/completions, model: m}}\n",
            "line 3: url should end before /chat/completions",
        ),
        (MODEL + "gateway: {host: 0.0.0.0, keys:k.yaml}\n", "line 3: keys needs a space after"),
        (MODEL + "gateway: {api_key:hunter2}\n", "line 3: api_key needs a space after"),
        (MODEL + "gateway:\n  api_key:hunter2\n", "line 3: gateway should be a mapping"),
        (MODEL + "gateway:\n  keys:\n", "line 4: keys has no value"),
        (MODEL + "gateway:\n  keys: ''\n", "line 4: keys has no value"),
        (MODEL + "gateway:\n  keys: null\n", "line 4: keys has no value"),
        (MODEL + "gateway:\n", "line 3: gateway has no value"),
        (MODEL + "    replicas: {min:0, max: 1}\n", "line 3: min needs a space after"),
        (MODEL + "    replicas: {max: 2, downscale_seconds: 1,800}\n", "line 3: 800 stands alone"),
        (MODEL + "    engine_args: {max_num_seqs:8}\n", "line 3: max_num_seqs needs a space"),
        (
            MODEL + "    name: a\n      cpus:2\n",
            "line 4: this would go on with the value in line 3",
        ),
        (MODEL + "    stop_id: [128,009]\n", "line 3: 009 looks like thousands"),
        (MODEL + "    drain_seconds: 1.800\n", "line 3: 1.800 looks like thousands"),
        (MODEL + "    model: c/d\n", "line 3: model is given twice. Is a dash missing"),
        (MODEL + "    cpus: 1\n\tgpus: 1\n", "line 4: .* a tab"),
        (MODEL + "    name: !env NAME\n", "line 3: .* put it in quotes"),
        (MODEL + "    name: a\x07\n", "line 3: .* control character"),
        (MODEL + "    name: &a [*a]\n", "refers to itself"),
    ],
)
def test_a_fault_is_reported_with_its_line(apps_of, text, message):
    with pytest.raises(SetupError, match=message) as error:
        apps_of(text)
    assert "hunter2" not in str(error.value)


def test_a_file_from_windows_reads_the_same(apps_of):
    assert apps_of(MODEL.replace("\n", "\r\n"), "utf-16") == apps_of(MODEL)


@pytest.mark.parametrize(
    ("lines", "flags"),
    [
        ("gpus: 4", {"--engine=vllm", "--engine-arg=tensor_parallel_size=4"}),
        ("engine: HF\n    name: [a, b]", {"--engine=hf", "--name=a", "--name=b"}),
        ("engine: vLLM\n    lora: {}", {"--engine=vllm", "--enable-lora"}),
        ("stop_id: 2\n    max_lora_bytes: 2GB", {"--stop-id=2", "--max-lora-bytes=2000000000"}),
        ("engine_args: {day: 2024-13-45}", {"--engine-arg=day=2024-13-45"}),
        ("name: [a, m]\n  - {model: a/b, name: [b, m]}", {"--name=b", "--name=m"}),
        ("max_context: 0100", {"--max-context=100"}),
        ("<<: {cpus: 3, dtype: float16}\n    dtype: float32", {"--threads=3", "--dtype=float32"}),
        (
            "engine_args: {a: null, b: [1, 0.50]}",
            {"--engine-arg=a=null", "--engine-arg=b=[1, 0.5]"},
        ),
        ("gpus: 0.5", {"--engine-arg=gpu_memory_utilization=0.45"}),
        (
            "cpus: 6\n    stop_id: [1, 2]\n    trust_remote_code: true",
            {"--threads=6", "--stop-id=1", "--stop-id=2", "--trust-remote-code"},
        ),
        (
            "chat_template: llama-3\n    engine_args: {enforce_eager: true}",
            {"--chat-template=llama-3", "--engine-arg=enforce_eager=true"},
        ),
    ],
)
def test_a_model_becomes_its_workers_flags(apps_of, lines, flags):
    assert flags <= set(apps_of(f"{MODEL}    {lines}\n")[-1]["args"]["flags"])


def test_adapters_change_only_what_the_controller_is_told(apps_of, tmp_path):
    before, after = apps_of(MODEL), apps_of(MODEL + "    lora: {acme: ./acme, hub: c/d}\n")
    assert before[1:] == after[1:] and before[0]["args"] == after[0]["args"]
    (declared,) = after[0]["deployments"][0]["user_config"]["declared"]
    assert declared["arguments"][:2] == [f"--lora=acme={tmp_path / 'acme'}", "--lora=hub=c/d"]


def test_what_is_missing_is_named(apps_of):
    nodes = [{"CPU": 4, "GPU": 1, "accelerator_type:A10G": 1}, {"CPU": 4, "GPU": 1}]

    def missing(lines):
        return shortfall(apps_of(f"{MODEL}    {lines}\n"), nodes)

    assert missing("gpus: 0.5\n    replicas: 4") is None
    assert re.search("needs 1 CPU and 2 GPU on one node.* 4 CPU and 1 GPU", missing("gpus: 2"))
    assert "replica 3 of a/b" in missing("gpus: 1\n    replicas: 3")
    assert "no GPU of type H100" in missing("gpus: 1\n    accelerator_type: H100")
    assert "there are 2 nodes" in missing("cpus: 1\ngateway: {replicas: 3}")


@pytest.mark.parametrize(
    ("text", "database"),
    [
        ("", None),
        ("database: postgresql://ann@host:5432/db", "postgresql://ann@host:5432/db"),
        ("gateway: {database: 'env:URL', replicas: 2}", "env:URL"),
        ("database: sqlite:///data/a.db", "sqlite:///{folder}/data/a.db"),
        ("gateway: {replicas: 2}", "none"),
    ],
)
def test_gateways_on_ray_get_a_database_that_all_of_them_see(tmp_path, text, database):
    (path := tmp_path / "cluster.yaml").write_text(MODEL + text)
    gateway = applications(read_cluster_file(path))[1]["args"]
    assert gateway["env"].get("CORRAL_DATABASE") == (database and database.format(folder=tmp_path))


def test_several_gateways_on_a_sqlite_file_get_a_warning(tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text(f"{MODEL}database: sqlite:///a.db\ngateway: {{replicas: 2}}\n")
    assert "cannot share a SQLite file" in run("up", path, "--dry-run").stderr


def test_the_dry_run_is_a_serve_config_and_holds_no_secret(tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text(
        f"{MODEL}    replicas: {{max: 3}}\nui: true\nredis: env:URL\ngateway: "
        f"{{api_key: 'env:KEY'}}\n"
    )
    printed = run(
        "up", path, "--dry-run", env={"KEY": "hunter2", "CORRAL_CLUSTER_TOKEN": "hunter2"}
    ).stdout
    assert len(ServeDeploySchema.model_validate(yaml.safe_load(printed)).applications) == 4
    assert "hunter2" not in printed


@pytest.mark.parametrize("spelt", ["0123456", "1.10", "2024-08-06", "1_000", "no"])
def test_a_name_or_revision_that_yaml_takes_for_another_type_is_read_as_spelt(tmp_path, spelt):
    path = tmp_path / "cluster.yaml"
    path.write_text(f"models:\n- model: a/b\n  name: {spelt}\n  revision: {spelt}\n")
    (model,) = read_cluster_file(path).models
    assert (model.name, model.revision) == ([spelt], spelt)
    for line in (f"name: [a, {spelt}]", f"lora: {{{spelt}: c/d}}"):
        path.write_text(f"models:\n- model: a/b\n  {line}\n")
        assert read_cluster_file(path).models[0].all_names[1] == spelt


@pytest.mark.parametrize("section", ["gateway", "ui"])
def test_up_refuses_to_open_a_gateway_without_keys_to_the_network(tmp_path, section):
    path = tmp_path / "cluster.yaml"
    path.write_text(f"{MODEL}{section}: {{host: 0.0.0.0}}\n")
    refused = run("up", path, "--dry-run")
    assert refused.returncode == 2 and "--no-auth" in refused.stderr


def test_the_ui_on_ray_is_told_who_may_reach_it(apps_of):
    apps = apps_of(f"{MODEL}ui: true\ngateway: {{no_auth: true, allowed_host: llm.example}}\n")
    for app in apps[1:3]:
        assert {"--no-auth", "--allowed-host=llm.example"} <= set(app["args"]["flags"])


def test_a_team_whose_last_member_is_removed_has_none(tmp_path):
    path = tmp_path / "fleet.yaml"
    path.write_text(MODEL + "teams:\n  ops:\n    members:\n    admin: true\n")
    assert read_cluster_file(path).teams["ops"].members == []
