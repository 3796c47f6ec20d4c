"""Models from a hub that gets new commits, and that fails."""

import shutil

import pytest

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.reading import ModelFiles
from corral.model.weights import fetch_weights
from corral.settings import ProfileSettings
from harness.cluster import Cluster, interrupted, ready, recited
from harness.processes import CORRAL
from tests.support.forks import Forked
from tests.support.hub import MODEL


def fetched(model=MODEL, **settings):
    checkpoint = Checkpoint.open(str(model), ProfileSettings(**settings))
    fetch_weights(checkpoint)
    return checkpoint


def content(checkpoint):
    return ModelFiles.read(checkpoint, ProfileSettings()).profile.revision


def test_content_is_the_same_for_every_commit_and_copy_until_one_byte_of_weights_differs(
    hub, tiny, tmp_path
):
    first = hub.commit(tiny)
    before_download = content(Checkpoint.open(MODEL))
    assert not list(hub.snapshot(first).glob("*.safetensors"))
    copy = shutil.copytree(fetched().folder, tmp_path / "copy")
    hub.commit(tiny, **{"README.md": b"Now with a logo."})
    same = [fetched(), fetched(hub.snapshot(first)), fetched(copy)]
    assert {content(checkpoint) for checkpoint in same} == {before_download}

    weights = bytearray((tiny / "model.safetensors").read_bytes())
    weights[5000] ^= 1
    hub.commit(tiny, **{"model.safetensors": bytes(weights)})
    assert content(Checkpoint.open(MODEL)) != before_download


def test_revision_takes_a_branch_or_a_commit_and_refuses_what_is_neither(hub, tiny):
    first, branch, _ = hub.commit(tiny), hub.commit(tiny, "old"), hub.commit(tiny)
    with pytest.raises(SetupError, match=r"no branch, tag or commit olde\. Check --revision"):
        fetched(revision="olde")
    assert [fetched(revision=ref).commit for ref in ("old", first)] == [branch, first]
    with pytest.raises(SetupError, match="--revision is for a model from the hub"):
        fetched(tiny, revision="old")


@pytest.mark.parametrize("status", [404, 429, 500, 503])
@pytest.mark.parametrize("failing", ["/", "/tree/", "/resolve/"])
def test_a_cached_model_opens_whichever_call_for_a_newer_commit_fails(hub, tiny, failing, status):
    cached = hub.commit(tiny)
    fetched()
    hub.commit(tiny, **{"README.md": b"Now with a logo."})
    hub.failures = {failing: status}
    # Twice, because the first attempt may move the cache's branch.
    assert [fetched().commit, fetched().commit] == [cached, cached]


def test_another_branch_never_stands_in_and_a_429_is_no_spelling_mistake(hub, tiny):
    hub.commit(tiny, "old"), hub.commit(tiny)
    fetched(revision="old")
    hub.failures = {"/": 429}
    with pytest.raises(SetupError, match=r"limiting requests \(429\)") as refusal:
        fetched()
    assert "spelling" not in str(refusal.value)


@pytest.mark.full
@pytest.mark.slow
def test_workers_of_one_content_share_a_pool_across_commits_and_copies(hub, tiny):
    first = hub.commit(tiny)
    fetched()
    with Cluster(env=hub.env, program=Forked) as cluster:
        api = cluster.gateway("--routing=round-robin")
        pinned = cluster.worker(f"--revision={first}", model=MODEL, program=CORRAL)
        workers = ready(api, pinned)
        hub.commit(tiny, **{"README.md": b"Now with a logo."})
        later = cluster.worker(model=MODEL, program=CORRAL)
        workers |= ready(api, later, cluster.worker(model=hub.snapshot(first)))

        replies = [api.post("/v1/completions", prompt="Hi", max_tokens=1) for _ in range(3)]
        assert {reply.headers["x-corral-worker"] for reply in replies} == workers.keys()
        assert interrupted(api, workers, max_tokens=20)[0] == [recited(20)]
