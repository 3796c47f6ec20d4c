"""What the synthetic engine is to Corral's gateway, for a proxy whose backends speak HTTP."""

import argparse
import asyncio
import json

import uvloop
from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--interval", type=float)
flags = parser.parse_args()


def event(choices, **more):
    head = {"id": "chatcmpl-" + "0" * 24, "object": "chat.completion.chunk", "created": 0}
    return f"data: {json.dumps({**head, 'model': 'm', 'choices': choices, **more})}\n\n".encode()


def choice(delta, finish=None):
    return [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]


TOKEN = event(choice({"content": " one"}))


async def next_step():
    """All streams get their token at the same moment, as from an engine that batches."""
    now = asyncio.get_running_loop().time() + 0.001
    await asyncio.sleep(flags.interval - now % flags.interval + 0.001 if flags.interval else 0)


async def chat(request):
    tokens = (await request.json())["max_tokens"]
    usage = {"prompt_tokens": 0, "completion_tokens": tokens}
    end = event(choice({}, "length")) + event([], usage=usage) + b"data: [DONE]\n\n"
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for left in reversed(range(tokens)):
        await next_step()
        await (response.write(TOKEN) if left else response.write_eof(TOKEN + end))
    return response


async def healthy(request):
    return web.json_response({})


app = web.Application()
app.add_routes([web.post("/v1/chat/completions", chat), web.get("/health", healthy)])
web.run_app(app, host=flags.host, port=flags.port, access_log=None, loop=uvloop.new_event_loop())
