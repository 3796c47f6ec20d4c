"""Pairs models for a battle, and keeps battles and their votes in the database."""

import secrets
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sqlalchemy import Connection, func, select, update

from corral.errors import Conflict, NotFound, Unavailable, quote
from corral.gateway.accounts.permissions import AllowedModels
from corral.gateway.storage.owned import new_id
from corral.gateway.storage.tables import battles

Side = Literal["a", "b"]
Winner = Literal["a", "b", "tie", "both_bad"]

_DAYS_TO_VOTE = 30


class Contestant(NamedTuple):
    """A model as it was when a battle began."""

    name: str
    fingerprint: str | None
    """None in a battle that an earlier release stored."""


@dataclass(frozen=True)
class Battle:
    """Two models, which only a vote reveals."""

    id: str
    models: dict[Side, Contestant]
    answered: frozenset[Side] = frozenset()
    """The sides that have begun an answer."""
    winner: Winner | None = None


def pair(allowed: AllowedModels) -> Battle:
    """Draw two different chat models. One with several names takes part under its first."""
    fleet = allowed.fleet
    contestants: dict[object, Contestant] = {}
    for name, entry in sorted(fleet.policy.hosted.items()):
        if entry.arena and allowed.allows(name):
            provider = entry.provider.url, entry.provider.model
            contestants.setdefault(provider, Contestant(name, entry.fingerprint))
    for pool in allowed.all():
        if pool.model.can_chat and fleet.takes_requests(pool):
            # The same revision on other workers may run on another engine, which people compare.
            workers = frozenset(link.worker.id for link in fleet.ready_links(pool))
            contestant = Contestant(pool.name, pool.fingerprint)
            contestants.setdefault((pool.fingerprint, workers), contestant)
    able = list(contestants.values())
    if len(able) < 2:
        served = f"only {able[0].name}" if able else "none"
        raise Unavailable(f"The arena needs two different chat models, and has {served}.")
    first, second = secrets.SystemRandom().sample(able, 2)
    return Battle(new_id("battle_"), {"a": first, "b": second})


def add_battle(connection: Connection, owner: str, battle: Battle) -> None:
    now = time.time()
    expires = now + _DAYS_TO_VOTE * 86400
    row: dict[str, object] = {"id": battle.id, "owner": owner, "created": now, "expires": expires}
    for side, model in battle.models.items():
        row[f"model_{side}"], row[f"fingerprint_{side}"] = model
        row[f"answered_{side}"] = False
    connection.execute(battles.insert(), row)


def find_battle(
    connection: Connection, owner: str, battle_id: str, *, lock: bool = False
) -> Battle:
    query = select(battles).where(battles.c.id == battle_id, battles.c.owner == owner)
    row = connection.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise NotFound(
            f"This key has no battle {quote(battle_id)}. One without a vote is kept for "
            f"{_DAYS_TO_VOTE} days."
        )
    answered: dict[Side, bool] = {"a": row.answered_a, "b": row.answered_b}
    return Battle(
        row.id,
        {
            "a": Contestant(row.model_a, row.fingerprint_a),
            "b": Contestant(row.model_b, row.fingerprint_b),
        },
        frozenset(side for side in answered if answered[side]),
        row.winner,
    )


def note_answer(connection: Connection, battle_id: str, side: Side) -> None:
    connection.execute(update(battles).where(battles.c.id == battle_id), {f"answered_{side}": True})


def add_vote(connection: Connection, owner: str, battle_id: str, winner: Winner) -> Battle:
    """Store a battle's one vote. The same vote may come again, as after a lost reply."""
    battle = find_battle(connection, owner, battle_id, lock=True)
    if battle.winner not in (None, winner):
        raise Conflict(f"This battle already has the vote {battle.winner}.", param="winner")
    if silent := sorted(battle.models.keys() - battle.answered):
        raise Conflict(f"Model {silent[0].upper()} has not answered yet.")
    connection.execute(
        update(battles).where(battles.c.id == battle_id), {"winner": winner, "expires": None}
    )
    return find_battle(connection, owner, battle_id)


def count_votes(connection: Connection) -> dict[tuple[Contestant, Contestant, Winner], int]:
    """Return the number of everyone's votes, by model A, model B and winner."""
    columns = battles.c
    sides = columns.model_a, columns.fingerprint_a, columns.model_b, columns.fingerprint_b
    query = select(*sides, columns.winner, func.count()).where(columns.winner.is_not(None))
    rows = connection.execute(query.group_by(*sides, columns.winner))
    return {(Contestant(*row[:2]), Contestant(*row[2:4]), row[4]): row[5] for row in rows}
