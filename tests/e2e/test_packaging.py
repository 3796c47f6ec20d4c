import subprocess
import sys
import zipfile

import pytest

from harness.api import served
from harness.processes import Process, call
from tests.support import models
from tests.support.installs import install
from tests.support.tiers import repeats

pytestmark = pytest.mark.slow

ROLES = ("controller", "workers", "gateway", "webui", "deploy")


def test_the_wheel_holds_every_source_and_data_file_under_one_name(project, wheel):
    expected = {
        name if name.startswith("corral/") else f"corral/{name}"
        for name in call("git", "ls-files", "corral", *ROLES, cwd=project).splitlines()
        if not (project / name).is_symlink()
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name
    } == expected


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The wheel and the git URL are installed into it in turn."""
    return tmp_path_factory.mktemp("outside") / "env"


@pytest.mark.parametrize("source", ["wheel", *repeats("git")])
def test_an_install_outside_the_checkout_answers_a_chat(
    source, project, wheel, environment, tmp_path
):
    origin = wheel.as_uri() if source == "wheel" else f"git+{project.as_uri()}"
    program = install(environment, f"corral[hf] @ {origin}")
    with served(models.SMOL, program=program, cwd=tmp_path) as api:
        assert "Paris" in api.say("What is the capital of France?", max_tokens=20)[0]


def test_a_missing_extra_gives_one_message(base_install):
    result = subprocess.run([*base_install, "serve"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "pip install '.[hf]'" in result.stderr


def test_the_gateway_and_the_cli_import_neither_torch_nor_transformers():
    imports = (
        "import sys, corral.cli, corral.gateway.app, corral.controller.app; print(*sys.modules)"
    )
    assert not {"torch", "transformers"} & set(call(sys.executable, "-c", imports).split())


@pytest.mark.parametrize(
    ("command", "sign"),
    [
        pytest.param(["inspect"], "A sample prompt", marks=pytest.mark.full),
        pytest.param(["count", "notes.txt", "--model"], "notes.txt", marks=pytest.mark.full),
        pytest.param(["gateway", "--port=0", "--tokenizer"], "listens at", marks=pytest.mark.full),
        (["worker", "--engine=synthetic", "--controller=@nowhere"], "will keep trying"),
    ],
    ids=["inspect", "count", "gateway", "worker"],
)
def test_a_command_that_runs_no_model_leaves_an_installed_torch_alone(command, sign, tmp_path):
    (tmp_path / "notes.txt").write_text("Flamingos are pink.")
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    with Process(*command, models.SMOL, env=env, cwd=tmp_path) as process:
        process.wait_for(sign)
        assert " transformers.utils\n" in process.output and " torch._C\n" not in process.output
