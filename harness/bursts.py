"""Many requests at the same moment."""

import asyncio

import aiohttp


async def send_at_once(url, key, bodies):
    """Return the status and the JSON of each reply."""

    async def post(session, body):
        async with session.post(url, json=body) as reply:
            return reply.status, await reply.json()

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {key}"},
        timeout=aiohttp.ClientTimeout(total=600),
    ) as session:
        return await asyncio.gather(*(post(session, body) for body in bodies))
