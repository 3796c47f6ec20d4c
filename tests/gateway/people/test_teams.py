"""Teams, proxy keys and people's own keys."""

import time

import httpx
import pytest

from harness.api import Api
from tests.support import models
from tests.support.lasting import as_key
from tests.support.people import (
    PRICES,
    PROXY_KEY,
    TEAMS,
    as_person,
    team_gateway,
    with_new_key,
)

KEYS = [
    {"name": "plain"},
    {"name": "of-staff", "team": "staff", "models": ["smol", "other"]},
    {"name": "of-ops", "team": "ops"},
    {"name": "of-nobody", "team": "gone"},
]


@pytest.fixture(scope="module")
def _teams():
    with team_gateway(*KEYS, max_keys=3) as api:
        api.add("other", models.profile(models.SMOL))
        api.model = "smol"
        yield api


@pytest.fixture
def api(_teams):
    _teams.apply(teams=TEAMS, prices=PRICES)
    return _teams


def me(client):
    return client.http.get("/me").raise_for_status().json()


def ask(client, model="smol", **fields):
    return client.post("/v1/completions", model=model, prompt="Hi", max_tokens=2, **fields)


def test_a_person_has_the_models_of_all_their_teams(api):
    kim, root = as_person(api, "KIM@Example.com"), as_person(api, "root")
    assert (me(kim)["person"], me(kim)["via"]) == ("kim@example.com", "proxy")
    assert [model["id"] for model in kim.http.get("/v1/models").json()["data"]] == ["smol"]
    assert [ask(kim).status_code, ask(kim, "other").status_code] == [200, 403]
    assert (me(root)["teams"], me(root)["admin"], me(root)["models"]) == (
        ["ops", "staff"],
        True,
        None,
    )
    assert [each.http.get("/metrics").status_code for each in (kim, root)] == [403, 200]


def test_the_header_means_nothing_without_a_proxy_key(api):
    named = {"x-forwarded-email": "root@example.com"}
    assert httpx.get(f"{api.url}/me", headers=named).status_code == 401
    assert as_key(api, "plain").http.get("/me", headers=named).json()["person"] is None
    for key in ("plain", "unused", "wrong", ""):
        reply = httpx.get(f"{api.url}/me", headers=named | {"x-corral-proxy-key": key})
        assert reply.status_code == 401


def test_a_clients_own_key_counts_before_the_key_that_a_proxy_adds(api):
    added = {"x-corral-proxy-key": PROXY_KEY, "x-forwarded-email": "lee@example.com"}
    assert httpx.get(f"{api.url}/me", headers=added).json()["person"] == "lee@example.com"
    # oauth2-proxy may pass on a token of its own.
    assert as_key(api, "a.jwt").http.get("/me", headers=added).json()["person"] == "lee@example.com"
    assert as_key(api, "plain").http.get("/me", headers=added).json()["key"] == "plain"
    own = with_new_key(as_person(api, "max"))
    assert own.http.get("/me", headers=added).json()["person"] == "max@example.com"
    foreign = added | {"origin": "https://example.org"}
    assert httpx.get(f"{api.url}/me", headers=foreign).status_code == 403


@pytest.mark.parametrize(
    "named",
    [
        [],
        [b""],
        [b"kim"],
        [b"*@example.com"],
        [b"kim@example.com, root@example.com"],
        [b"root@example.com", b"kim@example.com"],
    ],
)
def test_a_proxy_key_needs_exactly_one_address(api, named):
    headers = [(b"x-forwarded-email", each) for each in named]
    reply = as_key(api, PROXY_KEY).http.get("/me", headers=headers)
    assert reply.status_code == 401 and "X-Forwarded-Email" in reply.text


def test_an_address_that_only_looks_like_a_members_is_not_theirs(api):
    api.apply(
        teams={"ops": {"members": ["kim@example.com", "group:a@example.org", "zoë@example.com"]}}
    )
    client = as_key(api, PROXY_KEY).http
    statuses = [
        client.get("/me", headers={b"x-forwarded-email": each.encode()}).status_code
        for each in ("\N{KELVIN SIGN}im@example.com", "group:a@example.org", "zoë@example.com")
    ]
    assert statuses == [403, 403, 200]


def test_a_proxy_gives_groups_only_in_the_header_that_the_file_names(api):
    teams = {"ml": {"members": ["group:ml"]}}
    headers = {"x-user": "ned@example.org", "x-forwarded-groups": "sales, ml"}
    ned = as_person(api, "root", **headers)
    api.apply(teams=teams, sign_in={"header": "X-User"})
    assert ned.http.get("/me").status_code == 403
    api.apply(teams=teams, sign_in={"header": "X-User", "groups_header": "X-Forwarded-Groups"})
    key = with_new_key(ned)
    assert me(key)["teams"] == ["ml"]
    assert ned.http.get("/me", headers={"x-forwarded-groups": "sales"}).status_code == 403
    assert key.http.get("/me").status_code == 403


def test_a_proxy_that_leaves_out_the_groups_says_that_there_are_none(api):
    teams = TEAMS | {"ops": {"members": ["group:ops"], "admin": True}}
    api.apply(teams=teams, sign_in={"groups_header": "X-Forwarded-Groups"})
    key = with_new_key(as_person(api, "oda", **{"x-forwarded-groups": "ops"}))
    assert me(key)["admin"]
    assert not me(as_person(api, "oda"))["admin"]
    assert not me(key)["admin"]


def test_a_key_of_the_file_has_its_teams_models_but_not_its_admin_rights(api):
    assert me(as_key(api, "of-staff"))["models"] == ["smol"]
    of_ops = me(as_key(api, "of-ops"))
    assert (of_ops["teams"], of_ops["admin"], of_ops["models"]) == (["ops"], False, None)
    assert as_key(api, "of-nobody").http.get("/me").json()["error"]["code"] == "not_in_team"


def test_a_persons_key_follows_their_rights_and_shares_their_data(api):
    ann = as_person(api, "ann")
    key = with_new_key(ann)
    made = ann.ok("/v1/responses", input="Hi", max_output_tokens=2)
    assert key.client.responses.retrieve(made["id"]).id == made["id"]
    assert ask(key, "other").status_code == 403

    api.apply(teams={"all": {"members": ["ann@example.com"]}})
    assert ask(key, "other").status_code == 200
    api.apply(teams={"all": {"members": ["bob@example.com"]}})
    assert [ask(each).json()["error"]["code"] for each in (ann, key)] == ["not_in_team"] * 2
    api.apply()
    assert [ask(each).status_code for each in (key, as_key(api, "none"))] == [403, 401]


def test_people_see_and_revoke_their_own_keys_and_admins_everyones(api):
    bea, cal, root = (as_person(api, name) for name in ("bea", "cal", "root"))
    first, second = with_new_key(bea, "first"), with_new_key(bea, "second")
    listed = bea.http.get("/keys")
    assert [key["name"] for key in listed.json()["data"]] == ["first", "second"]
    assert first.made["key"] not in listed.text and "sha256" not in listed.text
    assert cal.http.get("/keys").json() == {"data": []}
    assert cal.http.delete(f"/keys/{first.made['id']}").status_code == 404
    assert first.made["id"] in root.http.get("/keys").text

    bea.http.delete(f"/keys/{first.made['id']}").raise_for_status()
    assert [ask(each).status_code for each in (first, second)] == [401, 200]
    root.http.delete(f"/keys/{second.made['id']}").raise_for_status()
    assert ask(second).status_code == 401


def test_a_key_cannot_make_one_that_outlives_it(api):
    dee = as_person(api, "dee")
    parent = with_new_key(dee, "parent", expires="1h")
    child = with_new_key(parent, "child", expires="30d")
    grandchild = with_new_key(child, "grandchild")
    assert parent.made["expires"] == child.made["expires"] == grandchild.made["expires"]
    dee.http.delete(f"/keys/{parent.made['id']}").raise_for_status()
    assert [ask(each).status_code for each in (child, grandchild)] == [401, 401]


def test_a_key_expires(api):
    key = with_new_key(as_person(api, "eli"), expires="2s")
    time.sleep(2)
    assert "expired at" in ask(key).json()["error"]["message"]


def test_bad_and_too_many_keys_are_refused(api):
    fay = as_person(api, "fay")

    def refusal(**body):
        return fay.http.post("/keys", json=body).json()["error"]["message"]

    assert "name is required" in refusal()
    assert "letters, digits" in refusal(name="=1+1\x1b")
    assert "has passed" in refusal(name="a", expires="2001-01-01")
    assert "duration such as" in refusal(name="a", expires="soon")
    for field in ("models", "team", "admin", "expires_in"):
        assert f"{field} is not supported" in refusal(name="a", **{field: "any"})
    for name in "abc":
        with_new_key(fay, name)
    assert "You have a key named a" in refusal(name="a")
    assert "the limit is 3 (--max-keys)" in refusal(name="d")
    assert as_key(api, "plain").http.post("/keys", json={"name": "a"}).status_code == 403


def test_an_admin_revokes_all_of_a_persons_keys(api):
    gus = as_person(api, "gus")
    key = with_new_key(gus)
    assert gus.http.delete("/people/gus@example.com").status_code == 403
    api.http.delete("/people/Gus@example.com").raise_for_status()
    assert ask(key).status_code == 401


def test_teams_lock_a_gateway_without_keys_and_no_later_file_opens_it(stack):
    assert stack.http.get("/me").json()["via"] is None
    stack.apply(teams=TEAMS)
    assert Api(stack.url).http.get("/me").status_code == 401
    stack.apply()
    assert Api(stack.url).http.get("/me").status_code == 401
