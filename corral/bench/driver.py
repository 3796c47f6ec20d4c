"""Simulates users: what they ask, how often, and how long each answer takes."""

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from corral.bench.report import Sample
from corral.client.errors import ConnectionBroken, Refused, StreamCut, UnexpectedReply, Unreachable
from corral.client.gateway import GatewayClient
from corral.errors import CorralError, SetupError, first_line

_NOT_CHUNKS = "The reply is not a stream of OpenAI's chat chunks."

_OTHER_KINDS = ("embedding", "rerank", "transcription")


@dataclass(frozen=True)
class Workload:
    """The chats of a load test: how many there are, how long, and when they start."""

    model: str
    chats: int
    clients: int = 1
    """Chats that run at once. Each client starts its next chat when its last one ends."""
    rate: float | None = None
    """Chats a second that start on time whatever the server does, in place of `clients`."""
    turns: int = 1
    prompt_words: int = 42
    max_tokens: int = 64
    seed: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    """Added to every request."""

    def questions(self) -> Iterator[list[str]]:
        """Return an iterator over the chats, each as the list of its user messages."""
        rng = random.Random(self.seed)
        turns = range(self.turns)
        _english_words()  # Load the words now, so that the first chat's time does not include it.
        return ([prose(self.prompt_words, rng) for _ in turns] for _ in range(self.chats))

    def body(self, messages: list[dict[str, str]]) -> dict[str, Any]:
        """Return the body of a streamed chat request for these messages."""
        return {
            "model": self.model,
            "messages": messages,
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.fields,
        }


def prose(words: int, rng: random.Random | None = None) -> str:
    """Return English text that starts with a random number, so that no prefix cache has it."""
    rng = rng or random.Random()
    source = _english_words()
    start = rng.randrange(len(source))
    rest = (source[at % len(source)] for at in range(start, start + words - 1))
    return " ".join([f"{rng.randrange(1000, 10_000)}.", *rest])


@functools.cache
def _english_words() -> list[str]:
    """Return the words of the language reference, which comes with every Python."""
    from pydoc_data.topics import topics

    words = " ".join(topics.values()).split()
    return [word for word in words if word.rstrip(".,").isalpha()]


async def first_model(client: GatewayClient) -> str:
    """Return the first model of the server's list that generates text, and is no provider's."""
    try:
        async with client:
            models = (await client.call("/v1/models"))["data"]
        chats = (model for model in models if model.get("kind") not in _OTHER_KINDS)
        return str(next(model["id"] for model in chats if not model.get("external")))
    except (Unreachable, ConnectionBroken) as error:
        raise SetupError(
            f"No server answers at {client.url}: {first_line(error.__cause__ or error)}. "
            "Start one, or pass --url."
        ) from error
    except Refused as error:
        raise CorralError(_cause(error, client)) from error
    except (UnexpectedReply, LookupError, TypeError, AttributeError, StopIteration) as error:
        failure = getattr(error, "failure", None)
        raise SetupError(
            failure or f"{client.url}/v1/models lists no model. Pass --model."
        ) from error


async def drive(client: GatewayClient, work: Workload, record: Callable[[Sample], None]) -> None:
    """Run the workload. Call `record` as each request ends, so that an interrupt loses none."""

    async def chat(questions: list[str], due: float) -> None:
        messages = []
        for turn, question in enumerate(questions):
            messages.append({"role": "user", "content": question})
            sample = Sample(turn)
            answer = await _ask(client, work.body(messages), sample, due)
            record(sample)
            if sample.error:
                return
            messages.append({"role": "assistant", "content": answer})
            due = time.perf_counter()

    async def chat_in_turn(chats: Iterator[list[str]]) -> None:
        for questions in chats:
            await chat(questions, time.perf_counter())

    async with client, asyncio.TaskGroup() as group:
        chats = work.questions()
        start = time.perf_counter()
        if work.rate is None:
            for _ in range(min(work.clients, work.chats)):
                group.create_task(chat_in_turn(chats))
            return
        for number, questions in enumerate(chats):
            # Times count from when a chat was due, or a late start would hide a slow server.
            due = start + number / work.rate
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(chat(questions, min(due, time.perf_counter())))


async def _ask(client: GatewayClient, body: dict[str, Any], sample: Sample, due: float) -> str:
    """Send one request, fill in its sample, and return its answer."""
    pieces, finished = [], False
    try:
        with contextlib.suppress(StreamCut):  # Not every server closes a stream with [DONE].
            async with contextlib.aclosing(client.stream("/v1/chat/completions", body)) as events:
                async for event in events:
                    now = time.perf_counter() - due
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
        # An answer that is only a stop token has no output, so time it by its last event.
        if sample.tokens and not sample.arrivals:
            sample.arrivals = [now]
    except CorralError as error:
        sample.error = first_line(_cause(error, client))[:200]
    except (ValueError, LookupError, TypeError, AttributeError):
        sample.error = _NOT_CHUNKS
    return "".join(pieces)


def _cause(error: CorralError, client: GatewayClient) -> str:
    """Return the words that a failure is counted under. They suit any server, not only Corral."""
    match error:
        case Refused(http_status=int(status)):
            return f"HTTP {status}: {error}"
        case UnexpectedReply():
            return error.failure or _NOT_CHUNKS
        case ConnectionBroken(__cause__=TimeoutError()):
            return f"Nothing came for {client.silence_seconds:g} seconds (--timeout)."
        case Unreachable() | ConnectionBroken():
            return first_line(error.__cause__ or error)
    return str(error)
