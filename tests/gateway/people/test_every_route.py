"""Every route is tried by those who must learn nothing of a person, and change nothing."""

import re

import httpx

from corral.gateway.app import create_app
from corral.gateway.generation.services import Services
from corral.settings import GatewaySettings
from harness.batches import batch_when, chat_body, lines_of, start_batch
from tests.support import models
from tests.support.lasting import as_key
from tests.support.people import PROXY_KEY, TEAMS, as_person, team_gateway, with_new_key
from tests.support.routes import OPEN_PATHS, SIGN_IN_PATHS

PRIVATE = "private-to-ann"


def things_of(ann):
    """Store one of everything. Return the ids, and the paths at which she reads them."""
    key = with_new_key(ann, PRIVATE)
    batch = start_batch(key.client, lines_of([chat_body("smol", max_tokens=2)]))
    batch = batch_when(key.client, batch)
    response = ann.ok("/v1/responses", input=PRIVATE)["id"]
    background = ann.ok("/v1/responses", input=PRIVATE, background=True)["id"]
    battle = ann.http.post("/arena/battles").raise_for_status().json()["id"]
    ann.http.put("/chats/her-chat", json={"title": PRIVATE, "messages": []}).raise_for_status()
    attachment = "/chats/her-chat/attachments/her-chat"
    ann.http.put(attachment, json={"data": PRIVATE}).raise_for_status()
    files = [batch.input_file_id, batch.output_file_id]
    ids = [key.made["id"], batch.id, *files, response, background, battle, "her-chat"]
    paths = ["/keys", "/chats/her-chat", "/v1/files", "/v1/batches", f"/v1/responses/{response}"]
    return ids, [*paths, attachment, f"/arena/battles/{battle}"]


def attempts(ids):
    """Yield each route with each id in its path, and a body that refers to that id."""
    for route in create_app(Services(GatewaySettings())).routes:
        for each in ids:
            path = re.sub(r"\{.*?\}", each, route.path.replace("{side}", "a"))
            body = {"model": "smol", "input": "Hi", "previous_response_id": each, "winner": "a"}
            body |= {"input_file_id": each, "endpoint": "/v1/chat/completions"}
            body |= {"completion_window": "24h", "messages": [{"role": "user", "content": "Hi"}]}
            for method in route.methods - {"HEAD"}:
                has_body = method in ("POST", "PUT") and not path.startswith("/auth/")
                if has_body or "{" in route.path or each == ids[0]:
                    yield method, path, body if has_body else None


def test_no_route_leaks_a_persons_things():
    teams = TEAMS | {"staff": {"members": ["ann@example.com", "bob@example.com"]}}
    with team_gateway() as api:
        api.add("other", models.profile(models.SMOL))
        api.model = "smol"
        ann, bob, gone, root = (as_person(api, name) for name in ("ann", "bob", "gone", "root"))
        gones_key = with_new_key(gone)
        api.apply(teams=teams)
        ids, paths = things_of(ann)
        before = [ann.http.get(path).raise_for_status().json() for path in paths]
        named = {"x-forwarded-email": "ann@example.com"}
        refused = [
            (httpx.Client(base_url=api.url, headers=named), 401),
            (as_key(api, PROXY_KEY).http, 401),
            (gone.http, 403),
            (gones_key.http, 403),
        ]
        for method, path, body in attempts([*ids, "ann@example.com"]):
            for client, status in refused:
                reply = client.request(method, path, json=body)
                assert reply.status_code == status or path in (*OPEN_PATHS, *SIGN_IN_PATHS), path
                assert PRIVATE not in reply.text and "smol" not in reply.text, path

            is_admins = path.startswith(("/keys", "/people", "/usage"))
            for other in [bob] if is_admins else [bob, root]:
                reply = other.http.request(method, path, json=body)
                assert reply.status_code < 500 and PRIVATE not in reply.text, path
                if path.startswith("/chats/"):
                    continue  # Each person chooses their own ids here, so any id is theirs to use.
                is_about_hers = any(each in path for each in ids)
                if is_about_hers or (method, path) in [("POST", "/v1/batches")]:
                    assert not reply.is_success, path
                if method == "GET" and reply.is_success:
                    assert not any(each in reply.text for each in ids), path
                    assert "ann@" not in reply.text, path
                if path == "/v1/responses":
                    assert not reply.is_success

        assert [ann.http.get(path).json() for path in paths] == before
