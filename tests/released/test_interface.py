"""Released flags, routes, metrics and replies still stand. Today's may have more."""

import json

import pytest
import yaml

from corral.gateway.api.fields.encoded_reasoning import decode_reasoning
from harness.models import profile
from harness.processes import CORRAL, call
from tests.released import DATA, commits_with, differences, interface, recorded
from tests.released.models import make_model


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with interface.scripted_fleet(tmp_path_factory.mktemp("models")) as api:
        yield api


def lost_words(old, new):
    """For each name in `old`, the words of its description that `new` lacks."""
    lost = {}
    for name, words in old.items():
        if name not in new:
            lost[name] = "all of it"
        elif not set(words.split()) <= set(new[name].split()):
            lost[name] = set(words.split()) - set(new[name].split())
    return lost


@pytest.mark.parametrize("commit", commits_with("flags.json"))
def test_every_command_keeps_its_flags_and_variables(commit):
    assert lost_words(recorded(commit, "flags.json"), interface.flags()) == {}


@pytest.mark.parametrize("commit", commits_with("routes.json"))
def test_every_route_keeps_its_methods_and_its_requests_fields(api, commit):
    assert lost_words(recorded(commit, "routes.json"), interface.routes(api)) == {}


@pytest.mark.parametrize("commit", commits_with("metrics.json"))
def test_every_metric_keeps_its_type_labels_and_buckets(api, commit):
    assert lost_words(recorded(commit, "metrics.json"), interface.metrics(api)) == {}


@pytest.mark.parametrize("commit", commits_with("replies.json"))
def test_every_request_gets_the_released_reply(api, commit):
    old, new = recorded(commit, "replies.json"), interface.replies(api)
    for then, now in zip(old["/status"]["models"], new["/status"]["models"], strict=True):
        # A revision covers more than it did, so only its form can be the same.
        assert len(then.pop("revision")) == len(now["revision"])
    assert differences(old, new) == []


@pytest.mark.parametrize("commit", commits_with("replies.json"))
def test_reasoning_that_a_client_kept_is_read(commit):
    replies = recorded(commit, "replies.json")
    encrypted = replies["kept reasoning"]["body"]["output"][0]["encrypted_content"]
    signature = replies["thinking"]["body"]["content"][0]["signature"]
    assert decode_reasoning(encrypted) == decode_reasoning(signature) == "Hm."


@pytest.mark.parametrize("commit", commits_with("serve.json"))
def test_a_cluster_file_means_what_it_meant(commit):
    def with_sorted_flags(part):
        return part | {name: sorted(part[name]) for name in ("flags", "arguments") if name in part}

    printed = call(*CORRAL, "up", "cluster.yaml", "--dry-run", cwd=DATA / commit)
    printed = printed.replace(str(DATA / commit), "FOLDER")
    old, new = (
        json.loads(json.dumps(config), object_hook=with_sorted_flags)
        for config in (recorded(commit, "serve.json"), yaml.safe_load(printed))
    )
    assert differences(old, new) == []


def test_the_report_of_a_load_test_keeps_its_fields_and_their_types(stack, tmp_path):
    def shape(text):
        return json.loads(text, parse_float=lambda _: "float")

    stack.add("m", profile(make_model(tmp_path, "chat"))).interval = 0.1
    flags = ["--url", stack.url, "--json", "--chats=2", "--turns=2", "--max-tokens=4"]
    new = shape(call(*CORRAL, "bench", *flags))
    for commit in commits_with("bench.json"):
        old = shape((DATA / commit / "bench.json").read_text())
        old["prompt_tokens"] = new["prompt_tokens"]  # The prompts are random.
        assert differences(old, new) == [], commit
