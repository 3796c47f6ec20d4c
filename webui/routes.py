"""The routes that the page's scripts call. Each passes the visitor's key to the gateway.

They are not Gradio events, because Gradio reloads the page when an event loses its connection.
"""

import asyncio
from typing import Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Request
from pydantic import BaseModel
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import JSONResponse, Response

from corral.client.gateway import Body, GatewayClient
from corral.client.status import takes_requests
from corral.errors import CorralError
from corral.records import RecordError
from corral.records.decoding import decode
from corral.webui import choose, fitting, fleet, tokens
from corral.webui.answers import Answer
from corral.webui.errors import is_lost_connection
from corral.webui.leaderboard import draw_leaderboard
from corral.webui.markdown import render_blocks
from corral.webui.settings import Settings
from corral.webui.streams import frame_stream
from corral.webui.visitor import NO_MODEL, Asker, Visitor, visitor_of

_MAX_BODY_BYTES = 2**27
_NO_GATEWAY = "The gateway does not answer. This page will keep trying."

_router = APIRouter()


def script_routes(gateway: GatewayClient) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.gateway = gateway
    for router in (_router, tokens.router, fitting.router, choose.router, fleet.router):
        app.include_router(router)
    app.add_exception_handler(CorralError, _refuse)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_MAX_BODY_BYTES)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, CorralError)
    return JSONResponse({"error": (await visitor_of(request)).explain(error)}, 400)


class Question(BaseModel):
    """A conversation that waits for its next answer."""

    model: str = ""
    settings: Settings = Settings()
    messages: list[dict[str, Any]]


class BattleQuestion(BaseModel):
    battle: str
    side: Literal["a", "b"]
    messages: list[dict[str, Any]]


class Vote(BaseModel):
    battle: str
    winner: str


@_router.post("/status")
async def status(visitor: Asker) -> dict[str, Any]:
    """Return the models that generate, and the trouble to show at the top of the page."""
    try:
        known = (await visitor.get("/status"))["models"]
    except CorralError as error:
        if is_lost_connection(error):
            return {"trouble": _NO_GATEWAY}
        return {"trouble": visitor.explain(error), "needsKey": error.code == "invalid_api_key"}
    models = [
        {"id": model["id"], "isUsable": takes_requests(model)}
        for model in sorted(known, key=lambda model: not model["chat"])  # The first is the default.
        if model["kind"] == "generation"
    ]
    has_model = any(model["isUsable"] for model in models)
    return {"models": models, "trouble": "" if has_model else NO_MODEL, "needsKey": False}


@_router.post("/answer")
async def answer(question: Question, visitor: Asker) -> Response:
    if not question.model:
        await visitor.model(None)  # This raises the reason why the picker is empty.
    request = {
        "model": question.model,
        "messages": question.settings.with_system(question.messages),
        "stream_options": {"include_usage": True},
        **question.settings.request_fields(),
    }
    return _stream(visitor, "/v1/chat/completions", request)


@_router.post("/count")
async def count(question: Question, visitor: Asker) -> dict[str, int]:
    body = {"model": question.model, "inputs": [question.settings.with_system(question.messages)]}
    reply = await visitor.post("/tokenlen", body)
    return {"used": reply["results"][0]["count"], "context": reply["context_length"]}


@_router.post("/render")
async def render(texts: list[str]) -> list[list[str]]:
    return [await asyncio.to_thread(render_blocks, text) for text in texts]


@_router.post("/text")
async def text(request: Request) -> str:
    """Return the text of the file that is the body."""
    try:
        return await asyncio.to_thread(decode, await request.body())
    except RecordError as error:
        raise RecordError(f"{request.query_params.get('name')}, {error}") from error


@_router.post("/battle")
async def battle(visitor: Asker) -> Any:
    return await visitor.post("/arena/battles", {})


@_router.post("/battle-answer")
async def battle_answer(question: BattleQuestion, visitor: Asker) -> Response:
    path = f"{_battle_path(question.battle)}/{question.side}/chat/completions"
    return _stream(visitor, path, {"messages": question.messages})


@_router.post("/vote")
async def vote(vote: Vote, visitor: Asker) -> Any:
    """Vote, and return the battle. If another tab has voted meanwhile, that vote stands."""
    battle = await visitor.get(path := _battle_path(vote.battle))
    if battle["winner"]:
        return battle
    return await visitor.post(f"{path}/vote", {"winner": vote.winner})


@_router.post("/leaderboard")
async def leaderboard(visitor: Asker) -> str:
    return draw_leaderboard(await visitor.get("/arena/leaderboard"))


def _battle_path(battle: str) -> str:
    return f"/arena/battles/{quote(battle, safe='')}"


def _stream(visitor: Visitor, path: str, request: Body) -> Response:
    return frame_stream(Answer(visitor, path, request | {"stream": True}).frames())
