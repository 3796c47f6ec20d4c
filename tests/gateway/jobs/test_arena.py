"""The arena's battles and votes, on each kind of database."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config

from corral.gateway.storage import schema
from corral.gateway.storage.sweeping import sweep
from corral.runtime.database import Database
from tests.support import models
from tests.support.dialogues import user
from tests.support.lasting import as_key, gateway_on, sql, with_database
from tests.support.tiers import repeats

SAYS = {"smol": "Hello there", "rival": "Good day"}


@pytest.fixture(scope="module", params=["sqlite", *repeats("postgres")])
def _arena(request, tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('arena')}/corral.db"
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").new_database()
    with gateway_on(url, api_key=["unused", "other"]) as api:
        api.engines = {"smol": api.engine}
        api.engines["rival"] = api.add("rival", models.profile(models.SMOL), context_length=200)
        yield api


@pytest.fixture
def arena(_arena):
    for name, engine in _arena.engines.items():
        engine.reset()
        engine.will_say(SAYS[name])
    sql(_arena.database, "DELETE FROM battles")
    return _arena


def new_battle(api):
    return f"/arena/battles/{api.http.post('/arena/battles').json()['id']}"


def ask(api, battle, side, text="Hi", **fields):
    body = {"messages": [user(text)], **fields}
    return api.http.post(f"{battle}/{side}/chat/completions", json=body)


def fought(api):
    """Return a battle in which both sides have answered, and each model's side."""
    battle = new_battle(api)
    said = {ask(api, battle, s).json()["choices"][0]["message"]["content"]: s for s in "ab"}
    return battle, {name: said[words] for name, words in SAYS.items()}


def vote(api, battle, winner):
    return api.http.post(f"{battle}/vote", json={"winner": winner})


def assert_blind(api, *replies):
    secrets = [*SAYS, *(worker["id"] for worker in api.workers()), "prompt_tokens", "is 200 tokens"]
    secrets.append(models.profile(models.SMOL).revision)
    for reply in replies:
        assert [each for each in secrets if each in f"{reply.headers.items()}{reply.text}"] == []


def test_only_the_vote_names_the_models_and_each_is_drawn_for_each_side(arena):
    first_sides = set()
    for _ in range(30):
        battle, sides = fought(arena)
        assert arena.http.get(battle).json()["models"] is None
        revealed = vote(arena, battle, "tie").json()
        assert revealed["models"] == {side: name for name, side in sides.items()}
        assert arena.http.get(battle).json() == revealed
        first_sides.add(revealed["models"]["a"])
    assert first_sides == set(SAYS)


def test_no_answer_header_or_error_gives_a_model_away(arena, stream):
    battle, sides = fought(arena)
    side = sides["rival"]
    good = ask(arena, battle, side, stream=stream, stream_options={"include_usage": True})
    assert (
        f"Model {side.upper()}" in good.text
        and "stream_options" in good.headers["x-corral-ignored"]
    )
    too_long = ask(arena, battle, side, "word " * 300, stream=stream)
    assert too_long.status_code == 400
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
    arena.engines["rival"].fail_after = 1
    failed = ask(arena, battle, side, stream=stream)
    assert f"Model {side.upper()} cannot answer now" in failed.text
    assert ask(arena, battle, side, logprobs=True).status_code == 400
    assert_blind(arena, good, too_long, failed, arena.http.get(battle))


def test_a_battle_takes_one_vote_from_its_own_key_after_both_have_answered(arena):
    battle = new_battle(arena)
    ask(arena, battle, "a", stream=True)
    early = vote(arena, battle, "a")
    assert early.status_code == 409 and "Model B has not answered" in early.text
    ask(arena, battle, "b", stream=True)
    other = as_key(arena, "other")
    assert vote(other, battle, "a").status_code == ask(other, battle, "a").status_code == 404
    assert vote(arena, battle, "c").status_code == 400

    winners = ["a", "b", "tie", "both_bad"] * 3
    with ThreadPoolExecutor(len(winners)) as pool:
        replies = list(pool.map(lambda winner: vote(arena, battle, winner), winners))
    stored = arena.http.get(battle).json()["winner"]
    assert [reply.status_code for reply in replies] == [
        200 if w == stored else 409 for w in winners
    ]
    assert other.http.get("/arena/leaderboard").json()["votes"] == 1


def test_the_leaderboard_counts_votes_and_only_battles_without_one_expire(arena):
    assert arena.http.get("/arena/leaderboard").json() == {"votes": 0, "models": []}
    for winner in ("rival", "rival", "rival", "smol", "both_bad"):
        battle, sides = fought(arena)
        vote(arena, battle, sides.get(winner, winner))
    left = new_battle(arena)
    sql(arena.database, "UPDATE battles SET expires = expires - 31 * 86400")
    with_database(arena.database, sweep)
    assert arena.http.get(left).status_code == 404
    board = arena.http.get("/arena/leaderboard").json()
    assert [(m["model"], m["wins"], m["losses"], m["ties"]) for m in board["models"]] == [
        ("rival", 3, 1, 1),
        ("smol", 1, 3, 1),
    ]


def test_an_answer_that_was_stopped_can_be_voted_on(arena):
    battle = new_battle(arena)
    for engine in arena.engines.values():
        engine.stall_after = 1
    for side in "ab":
        body = {"messages": [user("Hi")], "stream": True}
        with arena.http.stream("POST", f"{battle}/{side}/chat/completions", json=body) as reply:
            next(reply.iter_bytes())
    assert vote(arena, battle, "tie").status_code == 200


def test_votes_stay_with_the_revision_and_not_with_its_name(stack):
    old, new = models.profile(models.SMOL), models.profile(models.SMOL, "chatml")
    other = models.profile(models.SMOL, "vicuna")
    stack.add("rival", other, says=[SAYS["rival"]])
    first = stack.add("smol", old)
    battle, sides = fought(stack)
    vote(stack, battle, sides["smol"])
    unfinished, sides = fought(stack)

    def board():
        rows = stack.http.get("/arena/leaderboard").json()["models"]
        return [(row["model"], row["system_fingerprint"], row["wins"]) for row in rows]

    assert board() == [("smol", old.revision, 1), ("rival", other.revision, 0)]
    stack.add("smol", new, generation=1)
    first.stop()
    assert board()[0] == (f"smol@{old.revision}", old.revision, 1)
    refusal = ask(stack, unfinished, sides["smol"])
    assert refusal.status_code == 409 and "smol" not in refusal.text
    stack.add("veteran", old)
    assert board()[0] == ("veteran", old.revision, 1)


def test_two_names_of_one_model_do_not_meet(stack):
    stack.add("one", models.profile(models.SMOL), aliases=["two"])
    refusal = stack.http.post("/arena/battles")
    assert refusal.status_code == 503 and "has only one" in refusal.text


def test_a_database_of_the_first_schema_keeps_its_rows_and_gains_the_arena(database):
    def migrate_to_first(connection):
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(schema.__file__).parent / "migrations"))
        command.upgrade(config, "1")
        connection.exec_driver_sql(
            "INSERT INTO usage VALUES ('2026-01-02', 'anyone', '', 'old', 's', 1, 2, 3, 0)"
        )

    async def make():
        first = Database(database, lambda connection: False, migrate_to_first)
        await first.open()
        await first.aclose()

    asyncio.run(make())
    with gateway_on(database) as api:
        assert api.http.get("/usage").json()["rows"][0]["completion_tokens"] == 3
        assert api.http.get("/arena/leaderboard").json()["votes"] == 0
