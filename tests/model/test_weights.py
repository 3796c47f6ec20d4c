"""Which files are a checkpoint's weights, and what they make of its identity."""

import json
import shutil

import pytest

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.identity import weight_sources
from corral.model.weights import fetch_weights, find_weights
from tests.support import models
from tests.support.hub import MODEL

INDEX = "model.safetensors.index.json"


def index(*names):
    return json.dumps({"weight_map": {f"tensor{n}": name for n, name in enumerate(names)}})


def folder_of(folder, *names, **texts):
    """A checkpoint whose files hold their own names, or the given texts."""
    for name, text in ({name: name for name in names} | texts).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return Checkpoint.open(str(folder))


def identity(checkpoint):
    return weight_sources(checkpoint, with_code=False)


@pytest.mark.parametrize(
    ("loaded", "others", "texts"),
    [
        (["model.safetensors"], ["pytorch_model.bin"], {INDEX: index("stale.safetensors")}),
        (["a/b.safetensors"], ["consolidated.safetensors"], {INDEX: index("./a/b.safetensors")}),
        (["part.bin"], ["training_args.bin"], {"pytorch_model.bin.index.json": index("part.bin")}),
        (["pytorch_model.bin", "2_Dense/pytorch_model.bin"], ["run/pytorch_model.bin"], {}),
        (
            ["own.safetensors"],
            ["model.safetensors"],
            {"config.json": '{"transformers_weights": "own.safetensors"}'},
        ),
    ],
)
def test_the_weights_are_the_files_that_transformers_opens(tmp_path, loaded, others, texts):
    assert list(find_weights(folder_of(tmp_path, *loaded, *others, **texts)).sizes) == loaded


@pytest.mark.parametrize(
    ("texts", "reason"),
    [
        ({"model.gguf": ""}, "has no weights"),
        ({INDEX: index("a.safetensors", "b.safetensors"), "a.safetensors": ""}, "1 of its 2 .* b"),
        ({INDEX: index("../outside.safetensors")}, "lacks 1 of its 1"),
        ({INDEX: '{"weight_map": []}'}, "no weight_map"),
        ({INDEX: index(7)}, "no weight_map"),
        ({"model.safetensors": "half a download"}, "model.safetensors is unreadable"),
        ({"pytorch_model.bin": "version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
    ],
)
def test_missing_and_damaged_weights_are_refused(tmp_path, texts, reason):
    (tmp_path / "outside.safetensors").touch()
    with pytest.raises(SetupError, match=reason):
        fetch_weights(folder_of(tmp_path / "model", **texts))


def test_each_layer_of_an_embedder_is_part_of_its_identity(tmp_path):
    modules = json.dumps([{"path": ""}, {"path": "2_Dense"}, {"path": "router"}])
    names = ["2_Dense/model.safetensors", "2_Dense/config.json", "router/a/b/config.json"]
    checkpoint = folder_of(tmp_path, "model.safetensors", *names, **{"modules.json": modules})
    seen = [identity(checkpoint)]
    for name in names:
        (tmp_path / name).write_text("retrained")
        assert identity(checkpoint) not in seen
        seen.append(identity(checkpoint))
    folder_of(tmp_path, "2_Dense/pytorch_model.bin", "eval/results.json")
    assert identity(checkpoint) == seen[-1]


def test_every_file_that_an_index_names_is_part_of_the_identity(tmp_path):
    texts = {INDEX: index("layers-0.safetensors", "layers-1.safetensors")}
    checkpoint = folder_of(tmp_path, "layers-0.safetensors", "layers-1.safetensors", **texts)
    before = identity(checkpoint)
    (tmp_path / "optimizer.safetensors").write_text("no weights")
    assert identity(checkpoint) == before
    (tmp_path / "layers-1.safetensors").write_text("retrained")
    assert identity(checkpoint) != before


@pytest.mark.usefixtures("tiny")  # Its tokenizer is fetched before the hub is replaced.
def test_only_what_the_index_names_is_downloaded_and_a_copy_has_the_same_content(hub, tmp_path):
    names = ["model-0.safetensors", "mtp[1].safetensors"]
    folder = models.make_sharded(tmp_path / "sharded", name=names.__getitem__)
    commit = hub.commit(folder, **{"consolidated.safetensors": b"the same again"})
    checkpoint = Checkpoint.open(MODEL)
    content = identity(checkpoint)
    assert not list(hub.snapshot(commit).glob("*.safetensors"))

    fetch_weights(checkpoint)
    assert sorted(path.name for path in hub.snapshot(commit).glob("*.safetensors")) == names
    assert identity(Checkpoint.open(str(folder))) == content
    hub.commit(folder, **{names[1]: b"retrained"})
    assert identity(Checkpoint.open(MODEL)) != content


@pytest.mark.parametrize("failures", [{}, {"/": 503}], ids=["online", "offline"])
def test_a_cache_from_before_the_hubs_client_kept_listings_still_serves(hub, tiny, failures):
    commit = hub.commit(tiny)
    fetch_weights(Checkpoint.open(MODEL))
    shutil.rmtree(hub.snapshot(commit).parents[1] / "trees")
    hub.failures = failures
    checkpoint = Checkpoint.open(MODEL)
    fetch_weights(checkpoint)
    assert list(find_weights(checkpoint).sizes) == ["model.safetensors"]
