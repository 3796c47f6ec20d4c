"""No single slip in a key file or a cluster file grants more than the file did.

A slip is a lost dash, space, line or value. A lost line that held one whole setting leaves a file
that plainly says something else, so it may change that setting, and no other.
"""

import re
from datetime import UTC, datetime

import limits
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.deploy.cluster_file import read_cluster_file
from corral.errors import SetupError
from corral.gateway.accounts.key_file import KeyFile
from corral.gateway.accounts.keys import digest

NEVER = datetime.max.replace(tzinfo=UTC)
QUOTAS = st.sampled_from(["60/minute", "1000 per 2 hours", "60/minute; 5000/day"])
NAMES = st.lists(st.sampled_from(["chat", "gpt-4o", "a/b", "1.10"]), max_size=2, unique=True)
TIMES = ["2099-01-31", "2099-01-31 18:00:00+00:00", "2099-01-31T18:00-05:00"]
KEYS = st.one_of(
    st.fixed_dictionaries({"monitor": st.just(True)}),
    st.fixed_dictionaries(
        {},
        optional={
            "models": NAMES,
            "requests": QUOTAS,
            "tokens": QUOTAS,
            "admin": st.booleans(),
            "expires": st.sampled_from(TIMES),
        },
    ),
)
GATEWAYS = st.fixed_dictionaries(
    {"host": st.sampled_from(["0.0.0.0", "127.0.0.1"]), "keys": st.just("keys.yaml")},
    optional={
        "api_key": st.just("env:KEY"),
        "no_auth": st.just(False),
        "tls_cert": st.just("cert.pem"),
        "cors_origin": st.just(["http://localhost:5173"]),
        "allowed_host": st.just(["llm.example.com"]),
        "max_inputs": st.just(50),
    },
)
MODELS = st.fixed_dictionaries(
    {},
    optional={
        "trust_remote_code": st.booleans(),
        "revision": st.just("0123abc"),
        "replicas": st.just({"min": 0, "max": 2, "downscale_seconds": 1800}),
        "engine_args": st.just({"max_num_seqs": 8}),
    },
)


@st.composite
def written(draw, data):
    """One of the ways in which a person may lay the data out."""
    style = draw(st.sampled_from([False, None, True]))
    text = yaml.safe_dump(draw(data), default_flow_style=style, sort_keys=False, width=999)
    return text.replace("'2099", "2099").replace("00'", "00").replace("31'", "31")


@st.composite
def key_files(draw):
    entries = []
    for number, rights in enumerate(draw(st.lists(KEYS, min_size=2, max_size=3))):
        fields = {"name": f"k{number}", "sha256": digest(str(number)), **rights}
        entries.append(dict(draw(st.permutations(list(fields.items())))))
    return {"version": 1, "keys": entries}


@st.composite
def cluster_files(draw):
    models = []
    for number, fields in enumerate(draw(st.lists(MODELS, min_size=1, max_size=2))):
        models.append(dict(draw(st.permutations([("model", f"a/m{number}"), *fields.items()]))))
    return {"gateway": draw(GATEWAYS), "ui": {"port": 7861}, "models": models}


def slips(text):
    """Yield every text that one slip makes, with the line that was lost, if one was."""
    for pattern in ("-", " ", r"(?<=: )[^,{}\[\]\n]+", r"(?<=: )\[.*?\]", r"(?<=- )[^:\n]+\n"):
        for found in re.finditer(pattern, text):
            yield text[: found.start()] + text[found.end() :], ""
    for found in re.finditer(r".*\n", text):
        yield text[: found.start()] + text[found.end() :], found[0]


def is_whole_setting(line, name):
    return bool(re.match(rf" *{name}: \S", line))


def gains(old, new):
    """Yield the fields in which a key may do more than before."""
    if old.models is not None and (
        new.models is None or {"chat", "a/b"} & {*new.models} - {*old.models}
    ):
        yield "models"
    for unit in ("requests", "tokens"):
        before, after = (
            limits.parse_many(q) if (q := getattr(k, unit)) else [] for k in (old, new)
        )
        if not set(before) <= set(after):
            yield unit
    if new.admin > old.admin:
        yield "admin"
    if new.monitor < old.monitor:
        yield "monitor"
    if (new.expires or NEVER) > (old.expires or NEVER):
        yield "expires"


@settings(max_examples=60)
@given(written(key_files()))
def test_no_slip_in_a_key_file_gives_a_key_more(text):
    before = {key.sha256: key for key in KeyFile.parse(text.encode()).keys}
    for slipped, lost_line in slips(text):
        try:
            keys = KeyFile.parse(slipped.encode()).keys
        except SetupError as error:
            assert str(error).startswith("line ")
            continue
        for key in keys:
            for field in gains(before[key.sha256], key):
                assert is_whole_setting(lost_line, field), slipped


def guards(cluster):
    """All that decides who gets in, what code runs, and how many workers there are."""
    gateway = cluster.gateway
    names = ("host", "keys", "api_key", "no_auth", "tls_cert", "max_inputs")
    found = {("", name): getattr(gateway, name) for name in names}
    for model in cluster.models:
        found |= {(model.model, name): value for name, value in model.scaling}
        for name in ("trust_remote_code", "revision"):
            found[model.model, name] = getattr(model, name)
    return found


@settings(max_examples=40)
@given(text=written(cluster_files()))
def test_no_slip_in_a_cluster_file_changes_a_guard(text, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "slips.yaml"
    path.write_text(text)
    before = guards(read_cluster_file(path))
    for slipped, lost_line in slips(text):
        path.write_text(slipped)
        try:
            cluster = read_cluster_file(path)
        except SetupError as error:
            assert ", line " in str(error)
            continue
        assert "*" not in [
            *(cluster.gateway.cors_origin or ()),
            *(cluster.gateway.allowed_host or ()),
        ]
        for place, value in guards(cluster).items():
            if value != before[place]:
                holders = (place[1], "gateway" if not place[0] else "replicas")
                assert any(is_whole_setting(lost_line, name) for name in holders), slipped


ADMIN = f"version: 1\nkeys:\n- name: boss\n  sha256: {digest('boss')}\n  admin: true\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ADMIN}  name: ann\n  sha256: {digest('ann')}\n", "line 6: name is given twice"),
        (f"{ADMIN}  models:\n", "line 6: models has no value"),
        (f"{ADMIN}  models:\n  -\n", "line 7: an item of models is empty"),
        (f"{ADMIN}\tmodels: [a]\n", "line 6: .* a tab"),
        (f"{ADMIN}  model: [a]\n", 'line 6: "model" is not a known key'),
        (f"{ADMIN}- name: ann\n  sha256: corral-{'hunter2' * 6}\n", "line 7: sha256 should be"),
        (f"{ADMIN}  corral-{'hunter2' * 6}: a\n", "line 6: this is not a known key"),
        (
            f"{ADMIN}- {{name: a, sha256: {digest('a')}, owner: {digest('boss')}}}",
            "line 6: an earlier",
        ),
    ],
)
def test_a_fault_in_a_key_file_is_reported_with_its_line(text, message):
    with pytest.raises(SetupError, match=message) as error:
        KeyFile.parse(text.encode())
    assert "hunter2" not in str(error.value)
