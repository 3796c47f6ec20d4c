"""Signing in at a real OpenID Connect provider."""

import time
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

from harness.api import Api
from harness.oidc import CLIENT_SECRET, OidcProvider, sign_in
from harness.processes import free_port
from tests.support.lasting import sql
from tests.support.people import TEAMS, team_gateway

WITH_GROUP = TEAMS | {"ml": {"members": ["group:ml"], "models": ["smol"]}}


@pytest.fixture(scope="module")
def _signing_in():
    with pytest.MonkeyPatch.context() as patch, team_gateway(cors_origin=["*"]) as api:
        patch.setenv("OIDC_SECRET", CLIENT_SECRET)
        with OidcProvider(api.url, "https://llm.example.com/corral") as api.provider:
            yield api


@pytest.fixture
def api(_signing_in):
    _signing_in.apply(teams=WITH_GROUP, sign_in={"oidc": _signing_in.provider.section})
    return _signing_in


def signed_in(api, name, **claims):
    api.provider.add(name, **claims)
    browser, reply = sign_in(api.url, name)
    assert reply.status_code == 303, reply.text
    return browser


def stranger(api):
    return httpx.Client(base_url=api.url, trust_env=False)


def test_a_new_person_signs_in_with_pkce_and_gets_a_private_cookie(api):
    assert stranger(api).get("/auth/methods").json() == {"oidc": True}
    asked = parse_qs(urlsplit(stranger(api).get("/auth/sign-in").headers["location"]).query)
    assert (asked["response_type"], asked["code_challenge_method"]) == (["code"], ["S256"])

    api.provider.add("ann", email="Ann@Example.com")
    browser, reply = sign_in(api.url, "ann", path="/auth/sign-in?next=/ui/")
    assert reply.headers["location"] == "/ui/"
    cookie = next(each for each in reply.headers.get_list("set-cookie") if "corral_session" in each)
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    me = browser.get("/me").json()
    assert (me["person"], me["teams"], me["via"]) == ("ann@example.com", ["staff"], "session")
    assert (me["admin"], me["models"]) == (False, ["smol"])
    assert browser.cookies["corral_session"] not in str(
        sql(api.database, "SELECT * FROM credentials")
    )


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"email": "root@example.com", "email_verified": False}, "has not verified"),
        ({"email": "root@example.com", "email_verified": "false"}, "has not verified"),
        ({"email": "root@example.com", "email_verified": None}, "has not verified"),
        ({"email": None}, "did not give"),
        ({"email": "eve@example.com.example.org"}, "is in no team"),
        ({"email": "eve@notexample.com"}, "is in no team"),
    ],
)
def test_whoever_is_not_believed_or_in_no_team_gets_no_session(api, claims, cause):
    api.provider.add("eve", **claims)
    browser, reply = sign_in(api.url, "eve")
    assert reply.status_code == 403 and cause in reply.text
    assert browser.get("/me").status_code == 401
    assert not sql(api.database, "SELECT * FROM people WHERE address LIKE 'eve%'")


def test_whoever_was_refused_can_choose_another_account(api):
    api.provider.add("at-home", email="fay@example.org")
    api.provider.add("fay")
    browser, refusal = sign_in(api.url, "at-home")
    assert refusal.status_code == 403
    sign_in(api.url, "fay", browser)
    assert browser.get("/me").json().get("person") == "fay@example.com"


def test_a_callback_works_once_and_only_in_the_browser_that_began_it(api):
    api.provider.add("bob")
    _, reply = sign_in(api.url, "bob")
    other = stranger(api)
    assert "did not begin in this browser" in other.get(reply.url).text
    replayed = other.get(reply.url, headers={"cookie": reply.request.headers["cookie"]})
    assert replayed.status_code == 403 and "invalid_grant" in replayed.text
    assert other.get("/me").status_code == 401


@pytest.mark.parametrize(
    "target", ["//example.org", "/\\example.org", "https://example.org", "/\t/a"]
)
def test_sign_in_leads_to_no_other_site(api, target):
    assert stranger(api).get("/auth/sign-in", params={"next": target}).status_code == 400


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://example.org"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"},
    ],
)
def test_another_site_cannot_use_the_cookie_even_if_cors_allows_it(api, headers):
    browser = signed_in(api, "cat")
    for method, path in [("GET", "/me"), ("POST", "/keys"), ("POST", "/auth/sign-out")]:
        reply = browser.request(method, path, headers=headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "origin_not_allowed")
    assert browser.get("/me", headers={"origin": api.url}).is_success


def test_signing_out_ends_that_session_and_the_provider_asks_again(api):
    first, second = signed_in(api, "dan"), signed_in(api, "dan")
    secret = first.cookies["corral_session"]
    assert Api(api.url, key=secret).http.get("/me").status_code == 401
    first.post("/auth/sign-out").raise_for_status()
    assert (
        stranger(api).get("/me", headers={"cookie": f"corral_session={secret}"}).status_code == 401
    )
    assert second.get("/me").is_success

    api.provider.add("ann")
    sign_in(api.url, "ann", first)
    assert first.get("/me").json()["person"] == "ann@example.com"


def test_groups_are_those_of_the_last_sign_in_and_are_believed_for_a_bounded_time(api):
    outsider = {"email": "gil@example.org"}
    browser = signed_in(api, "gil", **outsider, groups=["other", "ml"])
    key = Api(api.url, key=browser.post("/keys", json={"name": "a"}).json()["key"])
    assert key.http.get("/me").json()["teams"] == ["ml"]

    api.apply(teams=WITH_GROUP, sign_in={"oidc": api.provider.section, "session_seconds": 1})
    time.sleep(1)
    assert browser.get("/me").status_code == 401
    assert "Sign in again" in key.http.get("/me").json()["error"]["message"]

    api.apply(teams=WITH_GROUP, sign_in={"oidc": api.provider.section})
    assert key.http.get("/me").is_success
    api.provider.add("gil", **outsider, groups=["other"])
    assert sign_in(api.url, "gil")[1].status_code == 403
    assert [each.get("/me").status_code for each in (key.http, browser)] == [403, 403]


def test_sessions_end_when_the_file_drops_the_provider(api):
    browser = signed_in(api, "hal")
    api.apply(teams=TEAMS)
    assert browser.get("/me").status_code == 401
    assert browser.get("/auth/sign-in").status_code == 404


def test_the_docs_lead_through_sign_in_and_load_nothing_from_elsewhere(api):
    api.provider.add("ida")
    browser, reply = sign_in(api.url, "ida", path="/docs")
    page = browser.send(reply.next_request)
    assert page.url.path == "/docs" and "swagger-ui" in page.text and "://" not in page.text
    for path in ("/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css", "/openapi.json"):
        assert browser.get(path).is_success


def test_behind_a_proxy_the_site_is_the_one_in_the_file(api):
    api.apply(
        teams=TEAMS,
        sign_in={"oidc": api.provider.section, "url": "https://llm.example.com/corral/"},
    )
    reply = stranger(api).get("/auth/sign-in", headers={"x-forwarded-host": "example.org"})
    asked = parse_qs(urlsplit(reply.headers["location"]).query)
    assert asked["redirect_uri"] == ["https://llm.example.com/corral/auth/callback"]
    assert "Secure" in reply.headers["set-cookie"]


def test_a_provider_that_is_away_or_refuses_the_secret_is_named_as_the_cause(api, monkeypatch):
    api.provider.add("ann")
    monkeypatch.setenv("WRONG_SECRET", "not-the-secret")
    wrong = api.provider.section | {"client_secret": "env:WRONG_SECRET"}
    api.apply(teams=TEAMS, sign_in={"oidc": wrong})
    _, reply = sign_in(api.url, "ann")
    assert "invalid_client" in reply.text and "not-the-secret" not in reply.text

    away = api.provider.section | {"issuer": f"http://127.0.0.1:{free_port()}"}
    api.apply(teams=TEAMS, sign_in={"oidc": away})
    reply = stranger(api).get("/auth/sign-in")
    assert reply.status_code == 503 and "provider did not answer" in reply.text
