"""The arena's routes."""

import copy
from functools import partial
from typing import Any

from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import (
    Conflict,
    ContextLengthExceeded,
    CorralError,
    InvalidRequest,
    QuotaSpent,
    StoreUnavailable,
)
from corral.gateway.api.arena import battles
from corral.gateway.api.arena.battles import Battle, Side, Winner
from corral.gateway.api.arena.ratings import Standing, rank
from corral.gateway.api.openai.chat import ChatRequest, ChatWriter
from corral.gateway.generation.answering import AnyRequest, prepare_generation
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import Body, invalid_field
from corral.gateway.http.routing import Context, new_router
from corral.gateway.http.sse import generation_reply

router = new_router("Arena")


class Vote(Body):
    winner: Winner


class BattleBody(TypedDict):
    id: str
    winner: Winner | None
    models: dict[Side, str] | None
    """Null until the vote."""


class Leaderboard(TypedDict):
    votes: int
    models: list[Standing]


@router.post("/arena/battles")
async def create_battle(context: Context) -> BattleBody:
    """Draw two of the key's chat models at random, and keep their names secret."""
    battle = battles.pair(context.models)
    await context.database.write(battles.add_battle, context.owner, battle)
    return _body(battle)


@router.get("/arena/battles/{battle_id}")
async def get_battle(battle_id: str, context: Context) -> BattleBody:
    """Return a battle. Once it has a vote, that includes its models."""
    return _body(await context.database.read(battles.find_battle, context.owner, battle_id))


@router.post("/arena/battles/{battle_id}/{side}/chat/completions")
async def answer(battle_id: str, side: Side, body: ChatRequest, context: Context) -> Response:
    """Have one side of a battle answer. This is a chat completion without `model` and usage."""
    if body.logprobs:
        raise invalid_field("logprobs", "would give a battle's model away.")
    database, label = context.database, f"Model {side.upper()}"
    battle = await database.read(battles.find_battle, context.owner, battle_id)
    if body.model:
        context.ignore(["model"])
    if body.streams_usage:
        context.ignore(["stream_options"])
    context.conceal = partial(conceal, label=label)
    contestant = battle.models[side]

    async def build(context: RequestContext) -> AnyRequest:
        request = await body.model_copy(update={"model": contestant.name}).to_request(context)
        if contestant.fingerprint not in (None, context.fingerprint):
            raise Conflict(f"{contestant.name} has been replaced since the battle began.")
        return request

    generation = await prepare_generation(context, build)
    generation.on_start = partial(database.write, battles.note_answer, battle.id, side)
    writer = BlindWriter(generation, streams_usage=False, model=label)
    return await generation_reply(generation, writer, stream=body.stream)


@router.post("/arena/battles/{battle_id}/vote")
async def vote(battle_id: str, body: Vote, context: Context) -> BattleBody:
    """Vote once both sides have answered, and learn their names."""
    database = context.database
    return _body(await database.write(battles.add_vote, context.owner, battle_id, body.winner))


@router.get("/arena/leaderboard")
async def leaderboard(context: Context) -> Leaderboard:
    """Rate the models from everyone's votes, and list those that the key may use, best first."""
    votes = await context.database.read(battles.count_votes)
    fleet = context.services.fleet
    served = {pool.name: pool.fingerprint for pool in fleet.pools()}
    served |= {name: entry.fingerprint for name, entry in fleet.policy.hosted.items()}
    standings = await context.threads.run(lambda: rank(votes, served, context.models.allows))
    return Leaderboard(votes=sum(votes.values()), models=standings)


def _body(battle: Battle) -> BattleBody:
    names = {side: contestant.name for side, contestant in battle.models.items()}
    return BattleBody(id=battle.id, winner=battle.winner, models=names if battle.winner else None)


def conceal(error: CorralError, label: str) -> CorralError:
    """Return the error in words that fit any model. The log keeps the original's."""
    match error:
        case QuotaSpent() | StoreUnavailable():
            return error
        case Conflict():
            message = f"{label} has been replaced. Start a new battle."
        case ContextLengthExceeded():
            message = f"The conversation is too long for {label}."
        case InvalidRequest():
            message = f"{label} cannot take this request. Check {error.param or 'its messages'}."
        case _:
            message = f"{label} cannot answer now. Try again, or start a new battle."
    concealed = copy.copy(error)
    concealed.args = (message,)
    return concealed


class BlindWriter(ChatWriter):
    """Writes a chat completion under a side's label. It leaves out usage, which is a telltale."""

    async def whole(self) -> dict[str, Any]:
        body = await super().whole()
        del body["usage"]
        return body
