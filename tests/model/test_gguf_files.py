"""Finding, reading and refusing GGUF files, on this machine and on the hub."""

import io
import json
import shutil

import gguf
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from corral.deploy.cluster_file import read_cluster_file
from corral.deploy.local import launch
from corral.deploy.local.placement import Gpu
from corral.deploy.serve_config import applications
from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.gguf import metadata
from corral.model.gguf.header import BLOCKS, read_header
from corral.model.gguf.names import choose_file, default_name
from corral.model.profile_builder import read_profile
from corral.model.reading import read_model
from corral.settings import ProfileSettings, WorkerSettings, from_flat
from corral.workers.engines.selection import check_can_run
from harness.gguf_files import write_gguf
from harness.processes import Process, run
from tests.support import models
from tests.support.forks import Forked
from tests.support.gguf_models import stand_in_program
from tests.support.hub import MODEL

DEFAULTS = ProfileSettings()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return models.make_offline(tmp_path_factory.mktemp("small"), "llama", vocab_size=8064)


@pytest.fixture(scope="module")
def whole(small, tmp_path_factory):
    return write_gguf(small, tmp_path_factory.mktemp("whole") / "Small-Q8_0.gguf")


def test_the_header_is_what_the_gguf_package_reads_and_no_weights_are_read(whole):
    reference = gguf.GGUFReader(whole)
    stream = io.BytesIO(whole.read_bytes())
    header = read_header(stream, whole.stat().st_size, "a.gguf")
    fields = {key: each for key, each in reference.fields.items() if not key.startswith("GGUF.")}
    assert header.metadata == {key: each.contents() for key, each in fields.items()}
    assert stream.tell() <= reference.data_offset
    assert BLOCKS.items() <= gguf.GGML_QUANT_SIZES.items()


def test_sampling_templates_and_several_ends_come_from_the_file(small, tmp_path):
    changes = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "tokenizer.ggml.eot_token_id": 1,
        "tokenizer.chat_template.tool_use": "{{ tools }}",
    }
    path = write_gguf(small, tmp_path / "a.gguf", changes=changes)
    models.edit_json(tmp_path / "generation_config.json", temperature=2)  # Another model's.
    profile = read_profile(str(path), DEFAULTS)
    assert (profile.sampling.temperature, profile.sampling.top_k) == (0.6, 20)
    assert profile.stop_ids.keys() == {0, 1, 2}
    assert (profile.tool_template, profile.context_length) == ("{{ tools }}", 256)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda content: b"", "is not a GGUF file"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda content: content[:5000], "its header is cut short"),
        (lambda content: content[:-40], "is cut short, at"),
        (lambda content: b"GGUF\1" + content[5:], "version 1"),
        (lambda content: content[:16] + b"\xff" * 8 + content[24:], "has a count of"),
    ],
)
def test_a_damaged_file_is_refused(whole, tmp_path, damage, reason):
    (path := tmp_path / "a.gguf").write_bytes(damage(whole.read_bytes()))
    with pytest.raises(SetupError, match=reason):
        check_can_run(str(path), WorkerSettings())
    with pytest.raises(SetupError, match=reason):
        read_profile(str(path), DEFAULTS)


@given(st.integers(0, 600), st.binary(min_size=1, max_size=8))
def test_any_damage_to_a_header_is_a_refusal_or_goes_unnoticed(whole, place, junk):
    content = whole.read_bytes()
    content = content[:place] + junk + content[place + len(junk) :]
    try:
        header = read_header(io.BytesIO(content), len(content), "a.gguf")
    except SetupError as error:
        assert str(error).startswith("a.gguf ")
    else:
        assert header.metadata


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"llama.pooling_type": 1}, "an embedding model"),
        ({"llama.attention.causal": False}, "an embedding model"),
        ({"general.architecture": "clip"}, "the vision or audio part"),
        ({"general.type": "adapter"}, "of the type adapter"),
        ({"general.architecture": "flux", "tokenizer.ggml.tokens": None}, "architecture flux"),
        ({"general.architecture": "phi3"}, "cannot be rebuilt exactly"),
    ],
)
def test_other_kinds_of_files_are_refused(small, tmp_path, changes, reason):
    path = write_gguf(small, tmp_path / "a.gguf", None, changes=changes)
    with pytest.raises(SetupError, match=reason):
        read_profile(str(path), DEFAULTS)


def test_every_part_of_a_split_file_must_be_there_and_whole(small, tmp_path):
    first = write_gguf(small, tmp_path / "a.gguf", tensors_per_file=8)
    *_, last = parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 and default_name(str(first)) == "a"
    for name in (first, last, tmp_path):
        assert Checkpoint.open(str(name)).gguf.paths == parts
    last.write_bytes(last.read_bytes()[:-40])
    with pytest.raises(SetupError, match=r"00003\.gguf is damaged"):
        read_profile(str(first), DEFAULTS)
    last.unlink()
    with pytest.raises(SetupError, match=r"a-00003-of-00003\.gguf is not beside it"):
        read_profile(str(first), DEFAULTS)
    with pytest.raises(SetupError, match="its name does not say so"):
        read_profile(str(first.rename(tmp_path / "b.gguf")), DEFAULTS)


def test_a_revision_follows_the_weights_and_not_the_name(whole, tmp_path):
    blob = shutil.copy(whole, tmp_path / "sha256-1f")
    revision = read_model(str(whole), DEFAULTS).profile.revision
    assert read_model(str(blob), DEFAULTS).profile.revision == revision
    assert default_name(str(blob)) == "sha256-1f"
    content = bytearray(whole.read_bytes())
    content[-5000] ^= 1
    blob.write_bytes(content)
    assert read_model(str(blob), DEFAULTS).profile.revision != revision


NAMES = [
    *("m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    *("m-Q2_K.gguf", "m-UD-Q2_K.gguf", "README.md"),
]


def test_a_tag_is_a_quantization_or_a_files_name():
    chosen = {None: 1, "q4_k_m": 1, "Q4_K": 0, "F16": 2, "Q8_0": 5, "UD-Q2_K": 8, "m-Q2_K.gguf": 7}
    for tag, index in chosen.items():
        assert choose_file("a/b", NAMES, tag) == NAMES[index]
    with pytest.raises(SetupError, match=r"2 GGUF files for Q2_K.*: m-Q2_K.gguf, m-UD-Q2_K.gguf"):
        choose_file("a/b", NAMES, "Q2_K")
    with pytest.raises(SetupError, match=r"no GGUF files for Q5_0.*m-BF16.gguf"):
        choose_file("a/b", NAMES, "Q5_0")


def test_a_hub_file_is_read_without_a_download_and_then_needs_no_hub(hub, small, whole, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    shutil.copy(whole, folder)
    write_gguf(small, folder / "Small-F16.gguf", "F16", tensors_per_file=8)
    snapshot = hub.snapshot(hub.commit(folder))
    revision = read_model(f"{MODEL}:q8_0", DEFAULTS).profile.revision
    assert revision == read_model(str(whole), DEFAULTS).profile.revision
    assert not list(hub.cache.rglob("*.gguf"))
    with pytest.raises(SetupError, match="no GGUF files for Q4_K_M"):
        Checkpoint.open(MODEL)

    hub.failures["resolve"] = 429
    with pytest.raises(SetupError, match="limiting requests"):
        read_model(f"{MODEL}:F16", DEFAULTS)
    hub.failures.clear()
    split = read_model(f"{MODEL}:F16", DEFAULTS)
    split.checkpoint.gguf.fetch()
    assert sorted(snapshot.iterdir()) == split.checkpoint.gguf.paths
    hub.failures["/"] = 503
    offline = read_model(f"{MODEL}:F16", DEFAULTS)
    offline.checkpoint.gguf.fetch()
    assert offline.profile == split.profile


def test_a_repository_is_gguf_only_if_it_holds_no_checkpoint(hub, small, whole):
    hub.commit(whole.parent, **{"config.json": b'{"model_type": "llama"}'})
    assert read_profile(MODEL, DEFAULTS).context_length == 256
    hub.commit(small, **{whole.name: whole.read_bytes()})
    assert not Checkpoint.open(MODEL).gguf and Checkpoint.open(f"{MODEL}:Q8_0").gguf


def test_a_cluster_file_finds_the_file_beside_it_and_names_it_without_a_path(tmp_path):
    sections = [{"model": "weights/Chat.gguf", "gpus": 2}, {"model": "a/b-GGUF:c.gguf"}]
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"models": sections}))
    local, on_hub = (
        app["args"] for app in applications(read_cluster_file(tmp_path / "fleet.yaml"))[2:]
    )
    assert local["flags"] == ["--threads=1", "--name=Chat", "--", f"{tmp_path}/weights/Chat.gguf"]
    assert on_hub["name"] == on_hub["flags"][-1] == "a/b-GGUF:c.gguf"


def test_memory_is_planned_for_the_file_and_its_cache(whole, monkeypatch):
    monkeypatch.setattr(launch, "visible_gpus", lambda: [Gpu("0", 10**10)])
    spec = launch.WorkerSpec(str(whole), WorkerSettings(), least=2, most=2)
    first, _ = launch.plan_launches([spec])[0]
    cache = 256 * 2 * 2 * 2 * 8 * 2  # Tokens, layers, keys and values, heads, their size, bytes.
    assert first.memory_bytes == 200 * 10**6 + whole.stat().st_size + cache
    assert first.gpus and not first.settings.engine.engine_arg


def test_a_context_whose_cache_would_fill_the_machine_is_shortened(small, tmp_path, monkeypatch):
    path = write_gguf(small, tmp_path / "a.gguf", changes={"llama.context_length": 2**20})
    files = Checkpoint.open(str(path)).gguf
    assert metadata.served_context(files, None) == 2**20
    monkeypatch.setattr(metadata, "total_bytes", lambda: files.size + 4 * 128 * 10240)
    assert metadata.served_context(files, None) == 10240
    assert metadata.served_context(files, 50000) == 50000


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"engine": "hf"}, "runs no GGUF file"),
        ({"dtype": "float16", "lora": ["a=b"]}, "takes no --dtype, --lora"),
        ({"engine_arg": ["host=0.0.0.0"]}, "no --engine-arg host"),
        ({"device": "mps"}, "takes no --device mps"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(whole, flags, reason):
    with pytest.raises(SetupError, match=reason):
        check_can_run(str(whole), from_flat(WorkerSettings, flags))


def failure_of(*arguments, **options):
    with Process(*arguments, program=Forked, **options) as process:
        assert process.popen.wait(120) == 2 and "Traceback" not in process.output
        return process.output


def test_a_missing_program_is_named_before_anything_starts(whole, tmp_path):
    section = {"model": str(whole), "replicas": {"min": 0, "max": 1}}
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"models": [section]}))
    for command in [("serve", whole), ("worker", whole), ("serve", tmp_path / "fleet.yaml")]:
        (line,) = failure_of(*command, env={"PATH": str(tmp_path)}).splitlines()
        assert "brew install llama.cpp" in line


def test_a_server_that_cannot_load_gives_its_reason(whole, tmp_path, monkeypatch):
    stand_in_program(tmp_path, monkeypatch, "echo 'error: unknown model architecture'; exit 1")
    output = failure_of("worker", whole, "--controller=http://127.0.0.1:1")
    assert "exited with code 1. It said: error: unknown model architecture" in output


def test_inspect_needs_neither_the_program_nor_torch_nor_transformers(whole, tmp_path):
    env = {"PATH": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}
    result = run("inspect", whole, "--json", env=env)
    report = json.loads(result.stdout)
    assert report["context_length"] == 256 and "llama-server" in report["refusal"]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tokenizers" in imported and not {"torch", "transformers"} & imported
