"""Prices, and the quotas of teams and of the people in them."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral.policy.models import Price
from corral.quotas import parse_quotas
from harness.processes import run, wait_until
from tests.support import models
from tests.support.lasting import as_key
from tests.support.people import ADMIN_KEY, PRICES, as_person, team_gateway, with_new_key

# One token of prompt at 1,000 for a million, and four of answer at 2,000.
COST = 0.009


@pytest.fixture(scope="module")
def api():
    with team_gateway(
        {"name": "service", "team": "shared"}, {"name": "own", "budget": "0.01/day"}
    ) as api:
        api.engine.will_say("more words than any answer here has room for")
        api.add("free", models.profile(models.SMOL), says=["as many words as the other one"])
        api.model = "smol"
        yield api


def new_team(api, **fields):
    """Apply a team that has spent nothing, and return its name and two of its people."""
    name = secrets.token_hex(4)
    api.apply(teams={name: {"members": [f"*@{name}.example"], **fields}}, prices=PRICES)
    return name, *(as_person(api, f"{each}@{name}.example") for each in "ab")


def ask(client, model="smol", **fields):
    fields = {"prompt": [7], "max_tokens": 4} | fields
    return client.post("/v1/completions", model=model, **fields)


def usage(client, by):
    return client.http.get("/usage", params={"by": by}).raise_for_status().json()["rows"]


def left(client):
    limits = client.http.get("/me").json()["limits"]
    return {(each["of"], each["unit"]): each["remaining"] for each in limits}


def test_a_price_counts_cached_tokens_apart():
    assert Price(input=0.10, cached=0.02, output=0.40).cost(1000, 10, 600) == 56_000
    assert Price(input=2).cost(3, 4, 1) == 14_000


@pytest.mark.parametrize("text", ["$5/day", "1,000/month", "1.000/month", "5", "-1/day", "5/eon"])
def test_a_budget_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError):
        parse_quotas("budget", text)


def test_a_budget_may_have_fractions_and_several_parts():
    daily, monthly = parse_quotas("budget", "0.10/day; 200 per month")
    assert (daily.amount, daily.seconds, daily.text) == (10**8, 86400, "0.10 per 1 day")
    assert (monthly.amount, monthly.seconds) == (200 * 10**9, 30 * 86400)


def test_cost_is_fixed_at_the_time_of_use(api):
    team, ann, bob = new_team(api)
    ask(ann), ask(with_new_key(ann)), ask(bob), ask(bob, "free")
    api.apply(teams={team: {"members": [f"*@{team}.example"]}}, prices={"smol": {"input": 1}})
    ask(bob)
    rows = [row for row in usage(api, "person,team") if row["team"] == team]
    assert [(row["person"][0], row["requests"], row["cost"]) for row in rows] == [
        ("a", 2, 2 * COST),
        ("b", 3, 0.009005),
    ]
    assert [(row["key"], row["cost"]) for row in usage(ann, "key")] == [
        (None, COST),
        ("laptop", COST),
    ]

    flags = ["usage", "--url", api.url, "--api-key=unused", "--by=person,team"]
    assert f"b@{team}.example,{team},3,3,12,0,0.009005" in run(*flags, "--csv").stdout.splitlines()


def test_a_team_shares_its_budget_and_overspends_by_one_answer_at_most(api):
    team, ann, bob = new_team(api, budget="0.05/month")
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(ask, [ann, bob] * 10))
    assert sorted(reply.status_code for reply in replies) == [200] * 6 + [429] * 14
    refusal = ask(ann)
    assert f"The team {team}'s budget, 0.05 per 1 month, is spent" in refusal.text
    assert int(refusal.headers["retry-after"]) > 29 * 86400
    assert left(bob) == {("team", "budget"): 0}
    assert ask(ann, "free").status_code == 200


def test_each_person_has_their_own_limits_over_all_of_their_keys(api):
    _, ann, bob = new_team(api, each={"requests": "2/hour", "budget": "1/day"}, tokens="100/day")
    clients = [ann, with_new_key(ann), with_new_key(ann, "phone"), bob]
    assert [ask(each).status_code for each in clients] == [200, 200, 429, 200]
    assert "Your quota of requests, 2 per 1 hour, is spent" in ask(ann).text
    expected = {("person", "requests"): 1, ("person", "budget"): 1 - COST, ("team", "tokens"): 85}
    wait_until(lambda: left(bob) == expected)


def test_a_request_that_the_team_refuses_costs_the_person_nothing(api):
    _, ann, bob = new_team(api, each={"requests": "5/hour"}, requests="1/hour")
    assert [ask(each).status_code for each in (ann, bob, bob)] == [200, 429, 429]
    assert left(bob)["person", "requests"] == 5


def test_a_request_for_more_than_is_left_is_told_how_much(api):
    _, ann, _ = new_team(api, budget="0.02/day")
    assert "has 0.02 left, and this request may use 0.081" in ask(ann, n=10).text


def test_the_first_team_that_has_the_model_pays(api):
    members = ["both@example.org"]
    teams = {"one": {"members": members, "models": ["free"]}, "two": {"members": members}}
    api.apply(teams=teams, prices=PRICES)
    person = as_person(api, members[0])
    ask(person), ask(person, "free")
    rows = usage(person, "team,model")
    assert [(row["team"], row["model"]) for row in rows] == [("one", "free"), ("two", "smol")]


def test_a_person_is_shown_no_limit_of_a_team_that_never_pays_for_them(api):
    def shown(**first):
        members = {"members": ["both@example.org"]}
        teams = {"one": members | first, "two": members | {"budget": "5/day"}}
        api.apply(teams=teams, prices=PRICES)
        return list(left(as_person(api, "both@example.org")))

    assert shown() == shown(models=["smol", "free"]) == []
    assert shown(models=["free"]) == [("team", "budget")]


def test_usage_keeps_peoples_keys_of_one_name_apart(api):
    name, *people = new_team(api)
    for person in people:
        ask(with_new_key(person, name)).raise_for_status()
    printed = run("usage", "--json", "--url", api.url, "--api-key", ADMIN_KEY).stdout
    rows = json.loads(printed)["rows"]
    counts = {row["person"]: row["requests"] for row in rows if row["key"] == name}
    assert counts == {f"a@{name}.example": 1, f"b@{name}.example": 1}


def test_keys_of_the_file_have_budgets_and_count_towards_their_team(api):
    api.apply(teams={"shared": {"members": ["x@example.org"], "budget": "0.01/day"}}, prices=PRICES)
    service, person, own = (
        as_key(api, "service"),
        as_person(api, "x@example.org"),
        as_key(api, "own"),
    )
    assert [ask(each).status_code for each in (service, person, service)] == [200, 200, 429]
    assert [ask(own).status_code for _ in range(3)] == [200, 200, 429]


def test_jobs_cost_and_count_as_live_requests_do(api):
    team, ann, _ = new_team(api, budget="1/day")
    client = with_new_key(ann).client
    body = {"model": "smol", "prompt": [7], "max_tokens": 4}
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}
        for name in "abc"
    ]
    file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
    assert [(row["team"], row["cost"]) for row in usage(ann, "team")] == [(team, 0.027)]

    made = client.responses.create(model="smol", input="Hi", background=True, max_output_tokens=4)
    used = wait_until(lambda: client.responses.retrieve(made.id).usage)
    spent = 0.027 + used.input_tokens / 1000 + used.output_tokens / 500
    assert usage(ann, "team")[0]["cost"] == pytest.approx(spent)
    wait_until(lambda: left(ann)["team", "budget"] == pytest.approx(1 - spent))
