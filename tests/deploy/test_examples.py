"""The example files in deploy/. They are only read: nothing is built or launched."""

import json
import re
import subprocess
import tomllib
from importlib.resources import files

import dockerfile
import jsonschema
import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement

from corral.deploy.capacity import shortfall
from corral.deploy.cluster_file import read_cluster_file
from corral.deploy.serve_config import applications, model_of, serve_config
from harness.programs import ROOT

DEPLOY = ROOT / "deploy"


def example(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def instructions(kind):
    return [c.value for c in dockerfile.parse_file(str(DEPLOY / "Dockerfile")) if c.cmd == kind]


def container(group):
    (only,) = group["template"]["spec"]["containers"]
    return only


@pytest.fixture
def cluster():
    return example("rayservice.yaml")["spec"]["rayClusterConfig"]


@pytest.fixture
def served():
    return yaml.safe_load(example("rayservice.yaml")["spec"]["serveConfigV2"])


def test_the_dockerfile_parses_and_copies_every_package():
    copied = {name for *sources, _ in instructions("COPY") for name in sources}
    assert copied >= {
        "corral",
        *(link.name for link in (ROOT / "corral").iterdir() if link.is_symlink()),
    }
    assert all((ROOT / name).exists() for name in copied)


@pytest.mark.parametrize(
    ("device", "failing", "expected"),
    [
        ("cpu", "", ["pip install /src[hf]", "rm -rf /src"]),
        ("gpu", "", ["pip install /src[vllm,hf]", "flashinfer download-kernels", "rm -rf /src"]),
        ("gpu", "flashinfer", ["pip install /src[vllm,hf]", "flashinfer download-kernels"]),
    ],
)
def test_only_the_gpu_image_gets_kernels_and_its_build_fails_without_them(
    device, failing, expected
):
    (script,) = (line for (line,) in instructions("RUN") if "pip install" in line)
    stubs = "".join(
        f'{name}() {{ echo {name} "$@"; return {int(name == failing)}; }}; '
        for name in ("pip", "flashinfer", "rm")
    )
    build = subprocess.run(
        ["/bin/sh", "-c", stubs + script],
        env={"DEVICE": device, "EXTRAS": "hf", "PATH": "/nonexistent"},
        capture_output=True,
        text=True,
    )
    assert (build.stdout.splitlines(), bool(build.returncode)) == (expected, bool(failing))


@pytest.mark.parametrize("name", ["compose.yaml", "compose.gpu.yaml"])
def test_a_compose_file_follows_the_compose_specification(name):
    schema = json.loads(
        (files("check_jsonschema") / "builtin_schemas/vendor/compose-spec.json").read_text()
    )
    jsonschema.validate(example(name), schema)


def test_the_launcher_file_follows_rays_schema():
    schema = json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(example("ray-up.yaml"), schema)


def test_the_ray_service_has_valid_pods_and_the_config_that_up_prints(cluster, served, tmp_path):
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.33", strict=True)
    source = re.findall(r"^#   (.*)", (DEPLOY / "rayservice.yaml").read_text(), re.MULTILINE)
    (tmp_path / "cluster.yaml").write_text("\n".join(source))
    assert served == serve_config(applications(read_cluster_file(tmp_path / "cluster.yaml")))


def test_kuberay_is_asked_for_a_token_and_told_a_supported_version(cluster):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (ray,) = map(Requirement, project["optional-dependencies"]["ray"])
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"] in ray.specifier


def test_the_worker_group_can_grow_to_hold_a_surge(cluster, served):
    (group,) = cluster["workerGroupSpecs"]
    limits = container(group)["resources"]["limits"]
    pod = {"CPU": float(limits["cpu"]), "GPU": float(limits["nvidia.com/gpu"])}
    (model,) = filter(model_of, served["applications"])
    assert cluster["enableInTreeAutoscaling"] is True
    assert not shortfall([model], [pod] * group["minReplicas"])
    assert not shortfall([model], [pod] * group["maxReplicas"], extra=model)
