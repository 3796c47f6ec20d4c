"""One suite for the store of responses, in memory, on a real Redis and in both databases."""

import asyncio

import pytest

from corral.errors import NotFound, StoreUnavailable
from corral.gateway.api.responses.input import InputItem
from corral.gateway.api.responses.store import ResponseStore, StoredResponse
from corral.gateway.storage import schema
from corral.runtime.database import Database
from corral.runtime.redis import connect
from harness.cluster import Cluster, ready, redis_server
from harness.processes import free_port
from tests.support.forks import Forked

# As the first release wrote it.
VERSION_1 = b'{"version":1,"response":{"id":"resp_a","output":[]},"input":[{"role":"user"}]}'


@pytest.fixture(scope="module")
def redis_url():
    with redis_server(port := free_port()):
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture(params=["memory", "redis", "sqlite", "postgres"])
def url(request):
    return "none" if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")


def with_store(url, scenario, room=1000, seconds=60):
    async def run():
        redis = connect(url) if url.startswith("redis") else None
        database = Database("none" if redis else url, schema.is_current, schema.migrate)
        try:
            if database.exists:
                await database.open()
            await scenario(ResponseStore(redis, database, room, seconds), redis)
        finally:
            await database.aclose()
            if redis:
                await redis.aclose()

    asyncio.run(run())


def record(name, size=300):
    return StoredResponse(1, {"id": name, "text": "x" * (size - 60)}, [])


async def held(store, owner, names):
    found = await asyncio.gather(
        *(store.get(owner, n, "id") for n in names), return_exceptions=True
    )
    assert all(isinstance(each, StoredResponse | NotFound) for each in found)
    return "".join(each.response["id"] for each in found if isinstance(each, StoredResponse))


def test_the_oldest_make_room_and_only_among_the_owners_own(url):
    async def scenario(store, _):
        await store.put("bob", record("z"))
        for name in "abcd":
            assert await store.put("ann", record(name))
        assert await held(store, "ann", "abcdz") == "bcd"
        await store.delete("ann", "c")
        await store.put("ann", record("e"))
        assert not await store.put("ann", record("f", size=1100))
        assert await held(store, "ann", "abcdef") == "bde"
        assert await held(store, "bob", "bz") == "z"

    with_store(url, scenario)


@pytest.mark.parametrize(
    ("evicted", "kept"), [("age", "bcd"), ("size", "bcd"), ("id:b", "acd"), ("id:a", "bcd")]
)
def test_a_key_that_redis_evicts_costs_no_room(redis_url, evicted, kept):
    async def scenario(store, redis):
        for name in "abc":
            await store.put(evicted, record(name))
            await asyncio.sleep(0.002)  # Without their list, records are ordered by their expiry.
        assert await redis.delete(f"corral:v1:responses:{evicted}:{evicted}")
        await store.put(evicted, record("d"))
        assert await held(store, evicted, "abcd") == kept
        for name in "efg":
            await store.put(evicted, record(name))
        assert await held(store, evicted, "abcdefg") == "efg"

    with_store(redis_url, scenario)


def test_responses_expire_and_leave_nothing_behind(url):
    async def scenario(store, redis):
        await store.put("eve", record("a"))
        await asyncio.sleep(1.1)
        assert await held(store, "eve", "a") == ""
        assert not redis or await redis.keys("*:eve:*") == []

    with_store(url, scenario, seconds=1)


def test_the_stored_format_opens_and_a_later_one_is_named(redis_url):
    async def scenario(store, redis):
        await redis.set("corral:v1:responses:old:id:resp_a", VERSION_1)
        assert (await store.get("old", "resp_a", "id")).input == [{"role": "user"}]
        await redis.set("corral:v1:responses:old:id:resp_a", b'{"version":2}')
        with pytest.raises(StoreUnavailable, match="format"):
            await store.get("old", "resp_a", "id")

    with_store(redis_url, scenario)


def test_an_item_of_the_first_release_opens_whatever_its_ignored_fields_hold():
    item = {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"}
    stored = item | {"input": {"n": 1}, "namespace": 5, "encrypted_content": []}
    assert InputItem.from_stored(stored) == InputItem.model_validate(item)


def test_gateways_share_responses_and_keep_their_own_while_redis_is_away():
    with Cluster(redis=True, program=Forked) as cluster:
        worker, one, other = cluster.worker(), cluster.gateway(), cluster.gateway()
        ready(one, worker), ready(other, worker)
        asked = {"input": "Hi", "max_output_tokens": 2}
        shared = one.ok("/v1/responses", **asked)
        following = other.ok("/v1/responses", **asked, previous_response_id=shared["id"])
        assert following["usage"]["input_tokens"] > shared["usage"]["total_tokens"]

        cluster.redis.stop()
        own = one.ok("/v1/responses", **asked)
        assert one.http.get(f"/v1/responses/{own['id']}").json() == own
        error = one.refusal("/v1/responses", 503, **asked, previous_response_id=shared["id"])
        assert error["code"] == "store_unavailable"
