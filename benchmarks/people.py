"""A request's CPU time with 5,000 people, against a key of the file: python -m benchmarks.people"""

import asyncio
import contextlib
import itertools
import random
import tempfile
from pathlib import Path

import uvloop
import yaml

from benchmarks.gateway import PACE, compare, megabytes
from corral.client.gateway import GatewayClient, bearer
from corral.gateway.accounts.credentials import Credential, add_key
from corral.gateway.accounts.keys import digest
from corral.gateway.storage import schema
from corral.runtime.database import Database
from harness.cluster import Cluster, ready
from harness.policies import publish
from harness.processes import cpu_seconds, wait_until

PEOPLE, TEAMS, CLIENTS, REQUESTS = 5000, 50, 16, 2500
QUOTAS = {"requests": "1000000/day", "budget": "1000000/month"}
WORDS = "the of and a to in is that it was for on are as with they be at one have".split()  # noqa: SIM905


def address(number):
    return f"person{number}@example.com"


async def make_keys(url):
    """Store a key for each person, and return their secrets."""
    made = [Credential.new("key", address(number), "laptop", None) for number in range(PEOPLE)]
    async with contextlib.aclosing(Database(url, schema.is_current, schema.migrate)) as database:
        for start in range(0, PEOPLE, 500):
            part = made[start : start + 500]
            await database.write(lambda each, part=part: [add_key(each, key, 1) for key, _ in part])
    return [secret for _, secret in made]


@contextlib.contextmanager
def gateway(*, of_people, has_quotas):
    """With quotas, a key has both, and of people each has their requests and a team its budget."""
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        keys, url = Path(folder, "keys.yaml"), f"sqlite:///{folder}/corral.db"
        key = {"name": "one", "sha256": digest("unused"), **(QUOTAS if has_quotas else {})}
        keys.write_text(yaml.safe_dump({"version": 1, "keys": [key]}))
        secrets = asyncio.run(make_keys(url)) if of_people else ["unused"]
        limits = {"budget": QUOTAS["budget"], "each": {"requests": QUOTAS["requests"]}}
        teams = {}
        for team in range(TEAMS if of_people else 0):
            members = [address(number) for number in range(team, PEOPLE, TEAMS)]
            teams[f"team{team}"] = {"members": members, **(limits if has_quotas else {})}
        api = cluster.gateway("--keys", keys, "--database", url)
        ready(api, cluster.worker(PACE))
        publish(cluster.urls[0], teams=teams, prices={"m": {"input": 0.1, "output": 0.4}})
        wait_until(lambda: api.http.get("/me", headers={"x-api-key": secrets[0]}).is_success)
        api.secrets = itertools.cycle(secrets)
        yield api


async def send(api):
    """Each request comes from the next person, with a prompt of 1,000 words of its own."""

    async def one_client(client):
        for _ in range(REQUESTS // CLIENTS):
            messages = [{"role": "user", "content": " ".join(random.choices(WORDS, k=1000))}]
            body = {"model": "m", "messages": messages, "max_tokens": 1, "stream": True}
            headers = bearer(next(api.secrets))
            async for _ in client.stream("/v1/chat/completions", body, headers=headers):
                pass

    async with GatewayClient(api.url) as client:
        await asyncio.gather(*(one_client(client) for _ in range(CLIENTS)))
    await asyncio.sleep(1)  # Saving the last of the usage belongs to the cost.


def per_request(api):
    before = cpu_seconds(api.process)
    uvloop.run(send(api))
    return (cpu_seconds(api.process) - before) / (REQUESTS // CLIENTS * CLIENTS) * 1e6


def main():
    for has_quotas in (False, True):
        with (
            gateway(of_people=True, has_quotas=has_quotas) as people,
            gateway(of_people=False, has_quotas=has_quotas) as key,
        ):
            kind = "with quotas" if has_quotas else "without quotas"
            compare(f"a request of {PEOPLE} people, {kind}", per_request, people, key, "one key")
            print(f"memory: {megabytes(people):.0f} MB, and {megabytes(key):.0f} MB for one key")


if __name__ == "__main__":
    main()
