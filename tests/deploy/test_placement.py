"""Where `corral serve` puts its workers. The CUDA driver is a mock."""

import ctypes
import json
import os
import re
import signal
import subprocess
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.deploy.local import gpus, launch
from corral.deploy.local.launch import Launch, WorkerSpec, plan_launches
from corral.deploy.local.placement import Gpu, GpuDemand, Placement, place
from corral.deploy.sections import USABLE_GPU_MEMORY
from corral.errors import SetupError
from corral.settings import EngineSettings, WorkerSettings
from harness import models
from harness.api import served
from harness.processes import wait_until

GB = 10**9

# Python runs this at the start of every process that has its folder in PYTHONPATH.
SITECUSTOMIZE = """
import ctypes, json, os, sys, uuid

class Driver:
    def cuInit(self, flags):
        assert sys.argv[0].endswith("cuda_probe.py"), "only the probe may initialize CUDA"
        allowed = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
        self.is_mig = allowed.startswith("MIG-")
        self.cards = [0] if self.is_mig else [int(each) for each in allowed.split(",") if each]
        return 0 if self.cards else 100

    def cuDeviceGetCount(self, count):
        count[0] = len(self.cards)

    def cuDeviceGet(self, device, ordinal):
        device[0] = self.cards[ordinal]
        return 101 if device[0] > 9 else 0

    def cuDeviceGetName(self, name, length, device):
        name.value = b"Mock MIG 1g.5gb" if self.is_mig else b"Mock"

    def cuDeviceGetUuid_v2(self, raw, device):
        raw.raw = uuid.UUID(int=device.value).bytes

    def cuDeviceTotalMem_v2(self, size, device):
        size[0] = 24 * 10**9

class Library(ctypes.CDLL):
    def __new__(cls, name, *rest, **options):
        return Driver() if name == "libcuda.so.1" else super().__new__(cls)

ctypes.CDLL = Library

if "worker" in sys.argv:
    import asyncio
    from corral.workers.engines.synthetic import SyntheticEngine

    def record(event):
        with open(os.environ["EVENTS"], "a") as file:
            place = [os.environ["CUDA_VISIBLE_DEVICES"], shares]
            print(json.dumps({"event": event, "pid": os.getpid(), "place": place}), file=file)

    async def load(engine):
        await asyncio.sleep(0.2)
        record("loaded")

    shares = [each for each in sys.argv if each.startswith("--engine-arg")]
    sys.argv[:] = [each for each in sys.argv if each not in shares]
    sys.argv.insert(sys.argv.index("--"), "--engine=synthetic")
    SyntheticEngine.start = load
    record("started")
"""


def cards(*gigabytes):
    return [Gpu(f"GPU-{index}", size * GB) for index, size in enumerate(gigabytes)]


def indices(placements):
    return [[int(gpu.id.removeprefix("GPU-")) for gpu in each.gpus] for each in placements]


def shares(placements):
    return [each.memory_share for each in placements]


def mock_id(card):
    return f"GPU-{uuid.UUID(int=card)}"


def test_workers_with_gpus_of_their_own_get_no_share():
    small, large = cards(24, 80)
    assert place([GpuDemand("a"), GpuDemand("b")], [small, large]) == [
        Placement((large,)),
        Placement((small,)),
    ]


def test_replicas_go_on_different_gpus():
    placements = place([GpuDemand("a"), GpuDemand("b")] * 2, cards(24, 24))
    assert indices(placements) == [[0], [1], [1], [0]]
    assert shares(placements) == [0.45] * 4


def test_replicas_share_a_gpu_if_they_fit_on_no_other():
    assert indices(place([GpuDemand("a", 1, 30 * GB)] * 2, cards(24, 80))) == [[1], [1]]


def test_small_models_leave_a_big_one_alone():
    demands = [GpuDemand("a", 1, GB), GpuDemand("b", 1, GB), GpuDemand("big", 1, 16 * GB)]
    placements = place(demands, cards(24, 24))
    assert (indices(placements), shares(placements)) == ([[1], [1], [0]], [0.45, 0.45, None])


def test_weights_get_their_room_before_the_rest_is_divided():
    demands = [GpuDemand("chat", 1, 16 * GB), GpuDemand("embedding", 1, GB // 10)]
    assert shares(place(demands, cards(24))) == [0.781, 0.118]


def test_weights_that_do_not_fit_get_shares_in_proportion():
    demands = [GpuDemand("a", 1, 20 * GB), GpuDemand("b", 1, 10 * GB), GpuDemand("unknown")]
    assert shares(place(demands, cards(24))) == [0.6, 0.3, 0.001]


def test_a_given_fraction_is_kept_and_the_others_divide_the_rest():
    demands = [GpuDemand("a", 1, GB, fraction=0.5), GpuDemand("b", 1, GB), GpuDemand("c", 1, GB)]
    assert shares(place(demands, cards(24))) == [0.45, 0.225, 0.225]


def test_models_on_demand_that_do_not_fit_together_get_room_to_take_turns():
    small, large = (GpuDemand("a", 1, size * GB, is_optional=True) for size in (4, 16))
    assert shares(place([small, small], cards(24))) == [0.45, 0.45]
    assert shares(place([small, small, large], cards(24))) == [0.291, 0.291, 0.9]


@given(
    st.lists(
        st.builds(GpuDemand, st.sampled_from("abc"), st.integers(1, 2), st.integers(GB, 40 * GB)),
        max_size=8,
    ),
    st.lists(st.sampled_from([16, 24, 80]), min_size=2, max_size=4),
)
def test_no_gpu_is_promised_more_than_it_has(demands, sizes):
    placements = place(demands, cards(*sizes))
    assert [len(set(each.gpus)) for each in placements] == [each.gpu_count for each in demands]
    for gpu in cards(*sizes):
        promised = shares(each for each in placements if gpu in each.gpus)
        assert len(promised) < 2 or sum(promised) <= USABLE_GPU_MEMORY + 1e-9


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """Plans the replicas of a model with 8 GB of weights, on GPUs of 24 GB."""
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(8 * GB)

    def plan(gpu_count, *engine_args, replicas=2, others=(), **engine):
        monkeypatch.setattr(launch, "visible_gpus", lambda: cards(*[24] * gpu_count))
        settings = WorkerSettings(engine=EngineSettings(engine_arg=list(engine_args), **engine))
        specs = [
            WorkerSpec(each, settings, replicas, replicas) for each in (str(tmp_path), *others)
        ]
        return [each for own in plan_launches(specs) for each in own], settings

    return plan


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ([0], {}),
        ([2], {"replicas": 1}),
        ([2], {"device": "cpu"}),
        ([2], {"device": "mps"}),
        ([2], {"device": "cuda:2"}),
        ([2], {"engine": "synthetic"}),
        ([2, "device_ids=[1]"], {}),
        ([2, "distributed_executor_backend=ray"], {}),
    ],
)
def test_nothing_is_placed(plan, arguments, options):
    launches, settings = plan(*arguments, **options)
    assert launches and all(each == Launch(each.model, settings) for each in launches)


def test_a_named_device_is_shared_by_all(plan):
    (first, second), _ = plan(2, device="cuda:1")
    assert first == second
    assert first.env == {"CUDA_VISIBLE_DEVICES": "GPU-1"}
    assert first.settings.engine == EngineSettings(
        device="cuda", engine_arg=["gpu_memory_utilization=0.45"]
    )


@pytest.mark.parametrize(
    "size", ["tensor_parallel_size=2", "--pipeline-parallel-size=2", "data-parallel-size=2"]
)
def test_a_parallel_worker_gets_several_gpus(plan, size):
    launches, settings = plan(4, size)
    assert [each.env["CUDA_VISIBLE_DEVICES"] for each in launches] == ["GPU-0,GPU-1", "GPU-2,GPU-3"]
    assert all(each.settings == settings and not each.gpu_share for each in launches)
    with pytest.raises(SetupError, match=r"needs 2 GPUs, but can use only 1\. Lower"):
        plan(1, size)


@pytest.mark.parametrize("size", ["0", "two", "1.5", "true"])
def test_a_parallel_size_must_be_a_count(plan, size):
    with pytest.raises(SetupError, match="whole number"):
        plan(2, f"tensor_parallel_size={size}")


@pytest.mark.parametrize(
    ("size", "expected"), [("tensor", ["0.533", "0.366"]), ("data", ["0.616", "0.283"])]
)
def test_shares_follow_the_weights_on_each_gpu(plan, size, expected):
    launches, _ = plan(2, f"{size}_parallel_size=2", replicas=1, others=["./missing"])
    assert [each.settings.engine.engine_arg[-1].partition("=")[2] for each in launches] == expected


def test_the_users_memory_settings_are_kept(plan):
    (first, _), settings = plan(1, "gpu-memory-utilization=0.3")
    assert (first.settings, first.env) == (settings, {})
    assert first.gpu_share
    (first, _), _ = plan(1, "kv_cache_tokens=99")
    assert first.settings.engine.engine_arg == ["kv_cache_tokens=99", "gpu_memory_utilization=0.45"]


@pytest.fixture
def mock_driver(monkeypatch, tmp_path):
    """Gives the processes that a test starts a mock of the CUDA driver."""
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_without_a_driver_no_process_is_started(monkeypatch):
    monkeypatch.setattr(gpus.cuda_probe, "DRIVER", "libmissing.so")
    monkeypatch.delattr(subprocess, "run")
    assert gpus.visible_gpus() == []


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [("3,1", [mock_id(3), mock_id(1)]), ("", []), ("MIG-a,MIG-b", ["MIG-a", "MIG-b"]), ("10", [])],
)
def test_the_driver_says_which_gpus_are_visible(
    mock_driver, monkeypatch, caplog, allowed, expected
):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert gpus.visible_gpus() == [Gpu(each, 24 * GB) for each in expected]
    assert ("CUDA error 101" in caplog.text) == (allowed == "10")


def test_serve_loads_sharing_workers_in_turn_and_restarts_one_in_its_place(mock_driver, tmp_path):
    path = tmp_path / "events"
    env = {"CUDA_VISIBLE_DEVICES": "3,1", "EVENTS": str(path)}

    def events():
        return [json.loads(line) for line in path.read_text().splitlines()]

    folder = models.checkpoint(models.SMOL).folder
    with served(folder, "--replicas=2", "--device=cuda:1", env=env) as api:
        assert [each["event"] for each in events()] == ["started", "loaded"] * 2
        os.kill(events()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: len(events()) > 4)
        logged = re.findall(r"goes on (.*)", api.process.output)
    assert logged == ["cuda:1, shared, with gpu_memory_utilization=0.45"] * 2
    expected = [mock_id(1), ["--engine-arg=gpu_memory_utilization=0.45"]]
    assert all(each["place"] == expected for each in events())
