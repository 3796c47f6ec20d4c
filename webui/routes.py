"""The routes that the page's scripts call. Each passes the visitor's credentials to the gateway.

They are not Gradio events, because Gradio reloads the page when an event loses its connection.
"""

from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, FailFast
from starlette.responses import Response

from corral.client.gateway import Body, takes_requests
from corral.errors import CorralError, InvalidRequest
from corral.runtime.threads import ThreadPools
from corral.webui import account, chats, choose, fitting, fleet, markup, recordings, tokens
from corral.webui.access import refusal
from corral.webui.answers import Answer
from corral.webui.routing import frame_stream, new_router
from corral.webui.settings import Settings
from corral.webui.visitor import NO_MODEL, Asker, Visitor

# Without failing at the first wrong item, each would take a kilobyte for its error.
Messages = Annotated[list[dict[str, Any]], FailFast()]

_router = new_router()


def script_routes(threads: ThreadPools) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.threads = threads
    app.include_router(_router)
    for module in (tokens, fitting, choose, fleet, chats, account, recordings):
        app.include_router(module.router)
    app.add_exception_handler(CorralError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, CorralError):
        error = InvalidRequest("The page sent what this server does not understand. Reload it.")
    return refusal(error, request.headers)


class Question(BaseModel):
    """A conversation that waits for its next answer."""

    model: str = ""
    settings: Settings = Settings()
    messages: Messages


class BattleQuestion(BaseModel):
    battle: str
    side: Literal["a", "b"]
    messages: Messages


class Vote(BaseModel):
    battle: str
    winner: str


@_router.post("/status")
async def status(visitor: Asker) -> dict[str, Any]:
    """Return the models that generate, who asks, and the trouble to show at the page's top."""
    known = (await visitor.get("/status"))["models"]
    models = [
        {"id": model["id"], "isUsable": takes_requests(model), "isExternal": model["external"]}
        for model in sorted(known, key=lambda model: not model["chat"])  # The first is the default.
        if model["kind"] == "generation"
    ]
    has_model = any(model["isUsable"] for model in models)
    return {
        "models": models,
        "trouble": "" if has_model else NO_MODEL,
        "needsKey": False,
        "person": visitor.person,
        "via": visitor.via,
    }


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
async def render(texts: Annotated[list[str], FailFast()], visitor: Asker) -> list[list[str]]:
    # A text that a page has cut may end in half a character.
    whole = [text.encode(errors="replace").decode() for text in texts]
    return [(await visitor.parsers.render(visitor.tenant, text)).blocks for text in whole]


@_router.post("/text")
async def text(request: Request, visitor: Asker, name: str = "The file") -> str:
    """Return the text of the file that is the body."""
    return await visitor.parsers.text(visitor.tenant, name, await request.body())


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
    path = _battle_path(vote.battle)
    battle = await visitor.get(path)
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


def draw_leaderboard(board: dict[str, Any]) -> str:
    """Return the HTML for a reply of `/arena/leaderboard`."""
    if not (models := board["models"]):
        return markup.remark("There are no votes yet.")
    lowest, highest = min(m["lower"] for m in models), max(m["upper"] for m in models)
    rows = [
        (
            model["model"],
            f"{model['rating']:.0f}",
            f"{model['lower']:.0f} to {model['upper']:.0f}",
            markup.bar(*((model[end] - lowest) / (highest - lowest) for end in ("upper", "lower"))),
            *(model[count] for count in ("wins", "losses", "ties")),
        )
        for model in models
    ]
    headings = ["Model", "Rating", "95% interval", "", "Wins", "Losses", "Ties"]
    return markup.table(headings, rows) + markup.remark(
        f"These are Bradley-Terry ratings from {board['votes']:,} "
        f"{'vote' if board['votes'] == 1 else 'votes'}. A lead of 400 means odds of ten to one. "
        "Where intervals overlap, more votes may change the order."
    )
