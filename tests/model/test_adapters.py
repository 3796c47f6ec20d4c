import contextlib
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from corral.errors import SetupError
from corral.model.adapters import describe_adapters
from corral.model.checkpoint import Checkpoint
from corral.model.lora import CONFIG_FILE, WEIGHTS_FILE
from corral.model.profile_builder import read_profile
from corral.model.weights import fetch_weights
from corral.settings import ProfileSettings
from harness.adapters import make_adapter
from tests.support import models
from tests.support.hub import MODEL, Hub

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def make_base(folder, architecture="llama", **changes):
    return models.make_offline(folder, architecture, vocab_size=8000, **changes)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("original"), base)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "acme")


def describe(base, *pairs, checkpoint=None):
    return describe_adapters([*pairs], checkpoint or models.checkpoint(base), models.profile(base))


def config(**changes):
    return lambda folder: models.edit_json(folder / CONFIG_FILE, **changes)


def tensor(name, value):
    def edit(folder):
        tensors = load_file(folder / WEIGHTS_FILE) | {name: value}
        (folder / WEIGHTS_FILE).unlink()
        save_file({k: v for k, v in tensors.items() if v is not None}, folder / WEIGHTS_FILE)

    return edit


def content(name, edit):
    return lambda folder: (folder / name).write_bytes(edit((folder / name).read_bytes()))


def test_an_adapter_is_known_by_its_content(base, original, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    first, copy = describe(base, f"first={original}", "copy=acme")
    assert (copy.name, copy.source, copy.commit) == ("copy", str(folder), None)
    digests = {first.digest, copy.digest}
    for change in config(lora_alpha=3), tensor(f"{Q_PROJ}.lora_A.weight", torch.ones(8, 32)):
        change(folder)
        digests.add(describe(base, "a=acme")[0].digest)
    assert len(digests) == 3


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["{}"], "not of the form NAME=SOURCE"),
        (["={}"], "not of the form NAME=SOURCE"),
        (["a={}", "a={}"], "Two adapters have the name a"),
        (["a={}/absent"], "adapter a .* is not a folder"),
        (["a={}/.."], f"has no {CONFIG_FILE}"),
    ],
)
def test_a_wrong_flag_is_refused(base, folder, pairs, message):
    with pytest.raises(SetupError, match=message):
        describe(base, *(pair.format(folder) for pair in pairs))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (config(peft_type="IA3"), 'peft_type is "IA3"'),
        (config(task_type="SEQ_CLS"), 'task_type is "SEQ_CLS"'),
        (config(use_dora=True), "use_dora true.*merge_and_unload"),
        (config(bias="all"), 'bias "all"'),
        (config(lora_bias=True), "lora_bias"),
        (config(init_lora_weights="pissa"), "pissa"),
        (config(target_parameters=["experts.down_proj"]), "target_parameters"),
        (config(layer_replication=[[0, 2]]), "layer_replication"),
        (config(alora_invocation_tokens=[5]), "alora_invocation_tokens"),
        (config(trainable_token_indices=[5]), "trainable_token_indices"),
        (config(use_next_years_variant=True), "use_next_years_variant"),
        (config(r=4), "no pair of rank 4"),
        (config(r="8"), "is damaged"),
        (config(rank_pattern={"(": 2}), "no regular expression"),
        (tensor("base_model.model.model.norm.weight", torch.ones(32)), "holds model.norm.weight"),
        (tensor("base_model.model.lm_head.lora_A.weight", torch.ones(8, 32)), "output layer"),
        (tensor("model.embed_tokens.lora_embedding_A", torch.ones(8, 9)), "holds model.embed_t"),
        (tensor(f"{Q_PROJ}.lora_B.weight", None), "no pair of rank 8"),
        (tensor(f"{Q_PROJ}.lora_A.weight", torch.ones(8, 32).int()), "I32 numbers"),
        (tensor(f"{Q_PROJ}.lora_A.weight", -torch.eye(8, 32).bfloat16() / 0), "not all numbers"),
        (content(CONFIG_FILE, lambda old: old[:-9]), "is damaged"),
        (content(CONFIG_FILE, lambda old: b'{"\xff": 1}'), "is damaged"),
        (content(WEIGHTS_FILE, lambda old: old[:-9]), "cut short"),
        (content(WEIGHTS_FILE, lambda old: b""), "cut short"),
        (content(WEIGHTS_FILE, lambda old: b"version https://git-lfs.github.com"), "git lfs pull"),
        (lambda folder: (folder / WEIGHTS_FILE).unlink(), f"has no {WEIGHTS_FILE}"),
    ],
)
def test_what_no_engine_would_apply_exactly_is_refused(base, folder, spoil, message):
    spoil(folder)
    with pytest.raises(SetupError, match=f"Cannot serve the adapter acme .*{message}"):
        describe(base, f"acme={folder}")


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"hidden_size": 64}, "hidden size 32, and the model 64"),
        ({"num_key_value_heads": 4}, r"k_proj has the shape \[16, 32\], and the model's \[32, 32"),
        ({"num_hidden_layers": 1}, "2 layers or more, the model 1"),
        ({"num_hidden_layers": 3}, "2 layers, and the model 3"),
        ({"architecture": "qwen2"}, "a LlamaForCausalLM, and the model a Qwen2ForCausalLM"),
        ({"architecture": "bloom"}, "the model has no model.layers.0"),
    ],
)
def test_an_adapter_for_another_base_is_refused(base, folder, changes, difference, tmp_path):
    other = make_base(tmp_path / "other", **changes)
    config(base_model_name_or_path=None, target_modules=["q_proj"])(folder)
    if "bloom" in changes.values():
        config(auto_mapping=None)(folder)  # As when peft was told the task.
    with pytest.raises(SetupError, match=f"made for another model: .*{difference}"):
        describe(base, f"acme={folder}", checkpoint=models.checkpoint(other))


def test_a_base_that_is_still_in_its_folder_is_compared(base, folder, tmp_path):
    config(auto_mapping=None)(folder)
    other = models.checkpoint(make_base(tmp_path / "other", "qwen2"))
    with pytest.raises(SetupError, match="has the model_type llama, and the model qwen2"):
        describe(base, f"acme={folder}", checkpoint=other)


def test_another_hub_model_of_the_same_shape_is_refused_but_no_copy(base, folder, caplog):
    from_hub = Checkpoint("team/Chat-1B", base, commit="0" * 40)
    copies = ["mirror/chat-1b-bnb-4bit", "team/Meta-Chat-1B", "other/Chat-1B-quantized.w4a16"]
    for stated in ["team/Chat-1B", *copies, "/runs/base", "models/base", None]:
        config(base_model_name_or_path=stated)(folder)
        describe(base, f"acme={folder}", checkpoint=from_hub)
    assert not caplog.text
    for stated in ["team/Base-1B", "/cache/models--team--Base-1B/snapshots/1f"]:
        config(base_model_name_or_path=stated)(folder)
        with pytest.raises(SetupError, match=r"for team/Base-1B, and the model is team/Chat-1B\."):
            describe(base, f"acme={folder}", checkpoint=from_hub)
    describe(base, f"acme={folder}")
    assert "is for team/Base-1B. Check that" in caplog.text


def test_an_embedding_model_takes_no_adapter(folder):
    with pytest.raises(SetupError, match="--lora is for models that generate text"):
        describe(models.MINILM, f"acme={folder}")


def test_a_template_that_writes_other_prompts_is_refused_unless_one_is_chosen(base, folder):
    own = folder / "chat_template.jinja"
    own.write_text("{# The same prompts. #}" + (base / "chat_template.jinja").read_text())
    describe(base, f"acme={folder}")
    own.write_text("{{ messages }}")
    with pytest.raises(SetupError, match=r"writes other prompts.*--chat-template"):
        describe(base, f"acme={folder}")
    chosen = read_profile(str(base), ProfileSettings(chat_template=str(own)))
    assert describe_adapters([f"acme={folder}"], models.checkpoint(base), chosen)


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"pad_token": "[PAD]"}, None),
        ({"extra_special_tokens": ["<tool>"]}, "has the token <tool>"),
        ({"eos_token": "<|endoftext|>"}, "--stop-id 0"),
    ],
)
def test_a_tokenizer_with_other_tokens_is_refused(base, folder, added, message):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens(added)
    tokenizer.save_pretrained(folder)
    with pytest.raises(SetupError, match=message) if message else contextlib.nullcontext():
        assert describe(base, f"acme={folder}")


def test_an_adapter_from_the_hub_is_pinned_to_its_commit(base, folder, tmp_path, monkeypatch):
    (local,) = describe(base, f"acme={folder}")
    with Hub(tmp_path / "cache") as hub:
        hub.stand_in(monkeypatch)
        commit = hub.commit(folder)
        (adapter,) = describe(base, f"acme={MODEL}")
        assert (adapter.source, adapter.commit, adapter.digest) == (MODEL, commit, local.digest)
        with pytest.raises(SetupError, match=f"--lora model={MODEL}$"):
            read_profile(MODEL, ProfileSettings())


def test_an_adapter_given_as_the_model_gets_the_right_command(base, folder, caplog):
    command = f"corral serve {base} --lora acme={folder}"
    with pytest.raises(SetupError, match=command):
        read_profile(str(folder), ProfileSettings())
    for name in ("tokenizer.json", "config.json"):
        shutil.copy(base / name, folder)
        caplog.clear()
        read_profile(str(folder), ProfileSettings())
        assert command in caplog.text
        with pytest.raises(SetupError, match=command):
            fetch_weights(Checkpoint.open(str(folder)))
