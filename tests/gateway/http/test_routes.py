"""A route of the gateway is an ordinary route of FastAPI's."""

from typing import Annotated

import pytest
from fastapi import Depends, Header, HTTPException, Request
from fastapi.testclient import TestClient

from corral.errors import Forbidden
from corral.gateway.app import create_app
from corral.gateway.generation.services import Services
from corral.gateway.http.bodies import Body
from corral.gateway.http.routing import Context, new_router
from corral.settings import GatewaySettings


class Note(Body):
    text: str


async def page_size(limit: int = 20):
    return limit


async def staff_only(x_team: Annotated[str, Header()] = ""):
    if not x_team:
        raise HTTPException(401, "Name your team.")
    if x_team != "staff":
        raise Forbidden("Staff only.")


@pytest.fixture(scope="module")
def client():
    router = new_router("Notes")

    @router.post("/notes/{number}", dependencies=[Depends(staff_only)], status_code=201)
    async def add(
        number: int,
        body: Note,
        limit: Annotated[int, Depends(page_size)],
        context: Context,
        request: Request,
    ):
        return [number, body.text, limit, context.size, len(await request.body())]

    app = create_app(Services(GatewaySettings()))
    app.include_router(router)
    return TestClient(app, "http://localhost", headers={"x-team": "staff"})


def test_dependencies_and_typed_parameters_reach_the_endpoint(client):
    reply = client.post("/notes/7?limit=3&colour=pink", content='{"text":"a","odd":1}')
    assert (reply.status_code, reply.json()) == (201, [7, "a", 3, 20, 20])
    assert reply.headers["x-corral-ignored"] == "colour, odd"


@pytest.mark.parametrize(
    ("team", "refusal"), [("guests", (403, "Staff only.")), ("", (401, "Name your team."))]
)
def test_a_dependency_can_refuse_a_request(client, team, refusal):
    reply = client.post("/notes/7", json={"text": "a"}, headers={"x-team": team})
    assert (reply.status_code, reply.json()["error"]["message"]) == refusal


def test_a_wrong_parameter_is_a_400_that_names_it_and_its_value(client):
    reply = client.post("/notes/7?limit=many", json={"text": "a"})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "limit")
    assert "valid integer" in error["message"] and '"many"' in error["message"]
