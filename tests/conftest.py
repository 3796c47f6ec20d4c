import gc
import os
import secrets
import shutil
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from harness.api import served
from harness.postgres import Postgres
from harness.processes import call
from tests.support import installs, models
from tests.support.scripted import Stack
from tests.support.tiers import repeats

# Triton reads this when it is imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")
if sys.platform != "linux":  # Only Linux has Triton, and only there is `gcc` sure to be GNU's.
    collect_ignore = [
        f"workers/test_{name}.py" for name in ("compiling", "gpu_path", "kernels", "native")
    ]
# A shell's background job ignores Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# As in `corral` itself: at Python's 700, collecting slows every import and every model.
gc.set_threshold(20_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server run in one process, so that it starts once."""
    # Llama 3's tokenizer takes long to make, so one process runs all the files that use it.
    llama3_files = {item.path for item in items if {"llama3", "any_model"} & set(item.fixturenames)}
    for item in items:
        engine = item.callspec.params.get("engine") if hasattr(item, "callspec") else None
        if engine == "remote-vllm":
            engine = "hf"  # That process has computed the reference answers already.
        server = "granite" if "granite" in item.fixturenames else engine
        if {"database", "postgres", "_lasting", "_arena"} & set(item.fixturenames):
            server = "postgres"
        if item.path in llama3_files:
            server = "llama3"
        if "browser" in item.fixturenames:
            server = "browser"
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(server or item.path.stem))
    # Quick files go last, so that no process waits at the end for another's slow one.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: ("e2e" not in item.path.parts, item.path not in slow_files))


@pytest.fixture(scope="module", autouse=True)
def _free_references():
    yield
    if models.reference_model.cache_info().currsize:
        models.free_references()


@pytest.fixture(autouse=True)
def _own_data_folder(monkeypatch, tmp_path_factory):
    """Quotas and jobs outlast a gateway, and must not reach the next test's."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / secrets.token_hex(8)))


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """`corral serve` keeps its token there, and one that is killed leaves it."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/corral.db"


@pytest.fixture(params=["sqlite", *repeats("postgres")])
def database(request):
    """The URL of an empty database of each kind."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(scope="session")
def granite():
    """The default model, with an embedding model beside it."""
    with served(models.GRANITE, models.MINILM) as api:
        api.model = models.GRANITE
        yield api


@pytest.fixture(scope="session")
def llama3(tmp_path_factory):
    return models.make_llama3(tmp_path_factory.mktemp("llama3"))


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    return models.make_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(params=[models.SMOL, models.GRANITE, "llama3", "sentencepiece"])
def any_model(request):
    """A model of each kind of tokenizer."""
    return request.param if "/" in request.param else request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return models.make_tiny(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="module")
def _scripted():
    with Stack() as stack:
        stack.add("smol", models.profile(models.SMOL))
        yield stack


@pytest.fixture
def scripted(_scripted):
    """A gateway for SmolLM2's tokenizer and template, whose engine says what it is told."""
    _scripted.engine.reset()
    return _scripted


@pytest.fixture
def stack():
    """A controller and a gateway with no workers yet."""
    with Stack() as stack:
        yield stack


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return installs.copy_of_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def wheel(project, tmp_path_factory):
    """Built from the sdist, so that one is tested too."""
    folder = tmp_path_factory.mktemp("dist")
    call(
        sys.executable,
        "-m",
        "uv",
        "build",
        "--python",
        sys.executable,
        "--out-dir",
        folder,
        project,
    )
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def base_install(wheel, tmp_path_factory):
    """The `corral` program with no extras, and so without torch."""
    return installs.install(tmp_path_factory.mktemp("base") / "env", wheel)
