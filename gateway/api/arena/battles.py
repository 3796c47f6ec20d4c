"""Pairs models for a battle, and keeps battles and their votes in the database."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, func, select, update

from corral.errors import Conflict, NotFound, Unavailable, quote
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.fleet.pool import Pool
from corral.gateway.storage.owned import new_id
from corral.gateway.storage.tables import battles

Side = Literal["a", "b"]
Winner = Literal["a", "b", "tie", "both_bad"]

_DAYS_TO_VOTE = 30


@dataclass(frozen=True)
class Battle:
    """Two models, which only a vote reveals."""

    id: str
    models: dict[Side, str]
    answered: frozenset[Side] = frozenset()
    """The sides that have given a whole answer."""
    winner: Winner | None = None


def pair(fleet: Fleet, pools: Iterable[Pool]) -> Battle:
    """Draw two different chat models. One with several names takes part under its first."""
    names: dict[object, str] = {}
    for pool in pools:
        if pool.model.can_chat and fleet.takes_requests(pool):
            # The same weights on other workers may be quantized, and so count as another model.
            workers = frozenset(link.worker.id for link in fleet.ready_links(pool))
            adapter = pool.adapter and pool.adapter.digest
            names.setdefault((pool.model.revision, workers, adapter), pool.name)
    if len(names) < 2:
        raise Unavailable(
            "The arena needs two different chat models, and has "
            f"{'only ' + next(iter(names.values())) if names else 'none'}."
        )
    first, second = secrets.SystemRandom().sample(list(names.values()), 2)
    return Battle(new_id("battle_"), {"a": first, "b": second})


def add_battle(connection: Connection, owner: str, battle: Battle) -> None:
    now = time.time()
    row = {"id": battle.id, "owner": owner, "created": now, "expires": now + _DAYS_TO_VOTE * 86400}
    for side, model in battle.models.items():
        row |= {f"model_{side}": model, f"answered_{side}": False}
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
        {"a": row.model_a, "b": row.model_b},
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
        raise Conflict(f"Model {silent[0].upper()} has not finished an answer yet.")
    connection.execute(
        update(battles).where(battles.c.id == battle_id), {"winner": winner, "expires": None}
    )
    return find_battle(connection, owner, battle_id)


def count_votes(connection: Connection) -> dict[tuple[str, str, Winner], int]:
    """Return the number of everyone's votes, by model A, model B and winner."""
    groups = battles.c.model_a, battles.c.model_b, battles.c.winner
    query = select(*groups, func.count()).where(battles.c.winner.is_not(None)).group_by(*groups)
    return {(a, b, winner): votes for a, b, winner, votes in connection.execute(query)}
