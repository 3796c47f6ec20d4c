"""Sends a workload's requests, and notes when their tokens come."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp

from corral.bench.report import Sample
from corral.bench.workload import Workload
from corral.client.sse import EventReader
from corral.errors import CorralError, SetupError, first_line


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None = None
    patience: float = 300
    """Seconds of silence after which a request has failed."""

    def session(self) -> aiohttp.ClientSession:
        """Not httpx: it takes more CPU for each token than the servers that it would measure."""
        return aiohttp.ClientSession(
            headers={"authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(connect=self.patience, sock_read=self.patience),
        )

    async def first_model(self) -> str:
        try:
            async with self.session() as session, session.get(f"{self.url}/v1/models") as response:
                await _check(response)
                models = json.loads(await response.read())["data"]
                return str(next(m["id"] for m in models if m.get("kind") != "embedding"))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(
                f"No server answers at {self.url}: {first_line(error)}. Start one, or pass --url."
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
            raise SetupError(f"{self.url}/v1/models lists no model. Pass --model.") from error


async def drive(server: Server, work: Workload, note: Callable[[Sample], None]) -> None:
    """Calls `note` as each request ends, so an interrupted run keeps what it has measured."""

    async def chat(questions: list[str], due: float) -> None:
        messages = []
        for turn, question in enumerate(questions):
            messages.append({"role": "user", "content": question})
            sample, answer = await _ask(session, server, work.body(messages), Sample(turn), due)
            note(sample)
            if sample.error:
                return
            messages.append({"role": "assistant", "content": answer})
            due = time.perf_counter()

    async def client(chats: Iterator[list[str]]) -> None:
        for questions in chats:
            await chat(questions, time.perf_counter())

    async with server.session() as session, asyncio.TaskGroup() as group:
        chats, start = work.questions(), time.perf_counter()
        if work.rate is None:
            for _ in range(min(work.clients, work.chats)):
                group.create_task(client(chats))
            return
        for number, questions in enumerate(chats):
            # Times count from when a chat was due, or a late start would hide a slow server.
            due = start + number / work.rate
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(chat(questions, min(due, time.perf_counter())))


async def _ask(
    session: aiohttp.ClientSession, server: Server, body: dict[str, Any], sample: Sample, due: float
) -> tuple[Sample, str]:
    reader, pieces, finished = EventReader(), [], False
    try:
        async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
            await _check(response)
            async for received in response.content.iter_any():
                now = time.perf_counter() - due
                for event in reader.feed(received):
                    if event.get("error"):
                        raise CorralError(_message(event))
                    if usage := event.get("usage"):
                        counts = {k: int(usage[k]) for k in ("prompt_tokens", "completion_tokens")}
                        sample.usage = usage | counts
                    for choice in event.get("choices") or ():
                        delta = choice.get("delta") or {}
                        finished |= bool(choice.get("finish_reason"))
                        pieces.append(delta.get("content") or "")
                        if any(value for key, value in delta.items() if key != "role"):
                            sample.arrivals.append(now)
        if not finished:
            raise CorralError("The stream ended with no finish reason.")
        # An answer can be all stop token, and still has a time to it.
        sample.arrivals = sample.arrivals or [now] * min(sample.tokens, 1)
    except TimeoutError:
        sample.error = f"Nothing came for {server.patience:g} seconds (--timeout)."
    except (CorralError, aiohttp.ClientError) as error:
        sample.error = first_line(error)[:200]
    except (ValueError, LookupError, TypeError, AttributeError):
        sample.error = "The reply is not a stream of OpenAI's chat chunks."
    return sample, "".join(pieces)


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        try:
            cause = _message(json.loads(await response.read()))
        except (ValueError, LookupError, TypeError):
            cause = response.reason or ""
        raise CorralError(f"HTTP {response.status}: {cause}")


def _message(failure: dict[str, Any]) -> str:
    error = failure["error"]
    return str(error["message"] if isinstance(error, dict) else error)
