"""`corral inspect` calls a model servable exactly when a worker serves it."""

import asyncio
import json
import shutil

import pytest

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.profile_builder import read_profile
from corral.settings import EngineSettings, ProfileSettings, WorkerSettings
from corral.workers.engines.preflight import Preflight
from corral.workers.engines.selection import create_engine
from harness.processes import run
from tests.support import models
from tests.support.hub import MODEL, Hub


def config(**changes):
    return lambda folder: models.edit_json(folder / "config.json", **changes)


def quantized(method, **options):
    return config(quantization_config={"quant_method": method, **options})


def rename(old, new):
    return lambda folder: (folder / old).rename(folder / new)


def lose_a_shard(folder):
    rename("model.safetensors", "a.safetensors")(folder)
    weight_map = {"first": "a.safetensors", "second": "b.safetensors"}
    models.edit_json(folder / "model.safetensors.index.json", weight_map=weight_map)


def make_adapter(folder):
    rename("model.safetensors", "adapter_model.safetensors")(folder)
    (folder / "config.json").unlink()
    models.edit_json(folder / "adapter_config.json", base_model_name_or_path="team/base")


def lose_the_head(folder):
    models.edit_tensors(folder, lambda old: {k: v for k, v in old.items() if "lm_head" not in k})


def add_own_pooling(folder):
    (folder / "modules.json").write_text('[{"type": "own.Pooling"}]')


def lose_the_pooling(folder):
    pooling = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    (folder / "modules.json").write_text(json.dumps([pooling]))


def index_without_metadata(folder):
    rename("model.safetensors", "a.safetensors")(folder)
    models.edit_json(folder / "model.safetensors.index.json", weight_map={"a": "a.safetensors"})


OWN_MODEL = {"AutoModelForCausalLM": "own.Model"}
CONFIG_CODE = """
from transformers import LlamaConfig

class Config(LlamaConfig):
    model_type = "custom"
"""
MODEL_CODE = """
from transformers import LlamaForCausalLM
from .configuration import Config

class Model(LlamaForCausalLM):
    config_class = Config
"""
IN_SMALL_FILES = [
    (rename("model.safetensors", "model.gguf"), "has no weights"),
    (rename("model.safetensors", "model-1-of-1.safetensors"), "no index that names them"),
    (lose_a_shard, "such as b.safetensors"),
    (index_without_metadata, "index.json of .* has no metadata"),
    (lose_the_pooling, "lacks 1_Pooling/config.json"),
    (make_adapter, "is an adapter for team/base"),
    (rename("config.json", "params.json"), "no config.json with a model_type"),
    (config(model_type="unheard_of"), "architecture unheard_of, which transformers"),
    (config(model_type="own", auto_map=OWN_MODEL | {"AutoConfig": "own.Config"}), "--trust-remote"),
    (config(model_type="vit", auto_map=OWN_MODEL), "--trust-remote-code"),
    (add_own_pooling, "--trust-remote-code"),
    (config(architectures=["LlamaForSequenceClassification"]), "Pass a decoder-only"),
    (config(model_type="t5", architectures=["T5ForConditionalGeneration"]), "Pass a decoder-only"),
    (quantized("awq", bits=4), "pip install gptqmodel"),
    (quantized("bitsandbytes", load_in_4bit=True), "a package is missing.*bitsandbytes"),
    (quantized("compressed-tensors"), "pip install compressed-tensors"),
    (quantized("exl3"), "quantized with exl3, which the hf engine cannot load"),
    (config(quantization_config={"bits": 4, "group_size": 64}), "an unnamed method"),
]
IN_A_FOLDER = [
    (lambda folder: (folder / "model.safetensors").write_bytes(b"half"), "is unreadable"),
    (lose_the_head, "lacks 1 weights of a text generator, such as lm_head.weight"),
    (config(vocab_size=50000), r"shape \[49152, 32\], and config.json makes it \[50000, 32\]"),
    (config(vocab_size=2**40), "Too little memory"),
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "cache") as hub:
        hub.stand_in(monkeypatch)
        yield hub


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    """The tiny model, with a tokenizer that loads in no time."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("small") / "model")
    words = {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2}, "merges": []}
    models.edit_json(folder / "tokenizer.json", model=words, added_tokens=[])
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    return folder


@pytest.fixture
def folder(small, tmp_path):
    return shutil.copytree(small, tmp_path / "model")


def refusal(model, trust=False, **engine):
    settings = WorkerSettings(
        profile=ProfileSettings(trust_remote_code=trust), engine=EngineSettings(**engine)
    )
    profile = read_profile(str(model), settings.profile)
    return Preflight(Checkpoint.open(str(model)), settings).refusal(profile)


def start_worker(model, trust=False):
    settings = WorkerSettings(profile=ProfileSettings(trust_remote_code=trust))
    profile = read_profile(str(model), settings.profile)
    engine = create_engine(Checkpoint.open(str(model)), profile, settings)
    asyncio.run(engine.start())
    return engine


@pytest.mark.parametrize(("spoil", "reason"), IN_SMALL_FILES)
def test_a_hub_model_is_refused_as_a_worker_refuses_it_and_neither_downloads_weights(
    hub, folder, spoil, reason
):
    spoil(folder)
    commit = hub.commit(folder)
    with pytest.raises(SetupError, match=reason) as refused:
        start_worker(MODEL)
    assert refusal(MODEL) == str(refused.value)
    assert not list(hub.snapshot(commit).glob("*.safetensors"))


@pytest.mark.parametrize(("spoil", "reason"), IN_A_FOLDER)
def test_a_folders_tensors_are_checked_too(folder, spoil, reason):
    spoil(folder)
    with pytest.raises(SetupError, match=reason) as refused:
        start_worker(folder)
    # Free memory changes from one moment to the next.
    assert refusal(folder).split(", and cpu has")[0] == str(refused.value).split(", and cpu has")[0]


def test_a_good_model_is_servable_unless_its_flags_are_wrong(hub, folder):
    commit = hub.commit(folder)
    assert refusal(folder) is refusal(MODEL) is refusal(MODEL, dtype="bfloat16") is None
    assert "more than the model's 256 tokens" in refusal(MODEL, max_context=300)
    assert "needs the vllm extra" in refusal(MODEL, engine="vllm")
    assert not list(hub.snapshot(commit).glob("*.safetensors"))
    start_worker(MODEL)

    (folder / "model.safetensors").unlink()
    assert refusal(folder, engine="synthetic") is None


def test_a_model_with_its_own_code_is_servable_if_that_code_runs(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.syspath_prepend(tmp_path / "py")
    config(model_type="custom", auto_map=OWN_MODEL | {"AutoConfig": "configuration.Config"})(folder)
    (folder / "configuration.py").write_text(CONFIG_CODE)
    (folder / "own.py").write_text(f"import absent_kernels\n{MODEL_CODE}")
    assert "absent_kernels" in refusal(folder, trust=True)
    (folder / "own.py").write_text(MODEL_CODE)
    assert refusal(folder, trust=True) is None
    assert start_worker(folder, trust=True).context_length == 256


def test_the_attention_kernel_that_a_config_names_need_not_be_installed(hub, folder):
    config(attn_implementation="flash_attention_2")(folder)
    hub.commit(folder)
    assert refusal(folder) is refusal(MODEL) is None
    assert start_worker(MODEL).context_length == 256


def test_an_embedding_model_is_servable():
    assert refusal(models.MINILM) is refusal(models.MINILM, engine="hf") is None


def test_inspect_gives_the_reason_beside_the_profile_and_still_succeeds(folder):
    (folder / "model.safetensors").unlink()
    shown = run("inspect", folder, "--json")
    report = json.loads(shown.stdout)
    assert (shown.returncode, report["servable"], report["context_length"]) == (0, False, 256)
    assert "has no weights" in report["refusal"]
