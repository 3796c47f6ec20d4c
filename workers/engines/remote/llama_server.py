"""llama.cpp's `llama-server`, through `/completion` with token ids in and out."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

import numpy as np

from corral.errors import SetupError
from corral.model.tokenizer import Tokenizer
from corral.protocol.wire import Logprob
from corral.workers.engines.remote.client import Client, ServerError
from corral.workers.engines.remote.server import GREEDY, Completion, Mask, RemoteServer, Token
from corral.workers.engines.remote.withheld import WithheldTokens

_PATH = "/completion"
# Added to a logit, this leaves no chance to the tokens without it.
_LIFT = 1000.0
_RELEASE_SECONDS = 3
_POLL_SECONDS = 0.005
# Without --parallel, a server has so many slots, and they share one context. It does not say so.
_SHARING_SLOTS = 4
# In a shared context, an answer is asked for in pieces, and holds room only for the next one.
_PIECE_TOKENS = 128

# What the server's own flags could otherwise change.
_NEUTRAL = {
    "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dynatemp_range": 0,
    "mirostat": 0,
    "min_keep": 0,
    "ignore_eos": False,
    "grammar": "",
    "n_cache_reuse": 0,
    "post_sampling_probs": False,
    "backend_sampling": False,
    # A parser that reads nothing. The default one fails on text that starts inside a character.
    "chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}),
}


class SharedContext:
    """Admits requests in order while their tokens fit the one context that slots may share.

    When that context is full, the server fails every request that it is running.
    """

    def __init__(self, tokens: int) -> None:
        self._size = tokens
        self._free = tokens
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def holding(self, tokens: int) -> AsyncIterator[float]:
        """Hold room for this many tokens within the block. Yield how long the wait for it was."""
        tokens, arrived = min(tokens, self._size), time.monotonic()
        async with self._turn:
            while self._free < tokens:
                self._freed.clear()
                await self._freed.wait()
            self._free -= tokens
        try:
            yield time.monotonic() - arrived
        finally:
            self._free += tokens
            self._freed.set()


class LlamaServer(RemoteServer):
    """A llama.cpp server."""

    kind = "llama.cpp"
    penalizes_answer_alone = False

    def __init__(
        self,
        client: Client,
        model: str,
        props: dict[str, Any],
        vocab_size: int,
        tokenizer: Tokenizer,
        *,
        shares_context: bool | None,
    ) -> None:
        self._client = client
        self._model = model
        self.context_length = props["default_generation_settings"]["n_ctx"]
        self.vocab_size = vocab_size
        # Each further request would hold one of the threads that also answer health checks.
        self.max_num_seqs = props["total_slots"]
        if shares_context is None:
            shares_context = self.max_num_seqs == _SHARING_SLOTS
        self.cache_tokens = self.context_length * (1 if shares_context else self.max_num_seqs)
        self._context = SharedContext(self.cache_tokens)
        self._longest_piece = _PIECE_TOKENS if shares_context else self.context_length
        self.lacks = {"mixed_penalties", "cutoffs"}
        self._withheld = WithheldTokens(tokenizer, vocab_size)
        self._plain_id = tokenizer.encode("a")[-1]

    async def detokenize(self, token_ids: list[int]) -> str:
        known = [token_id for token_id in token_ids if token_id < self.vocab_size]
        reply = await self._client.post("/detokenize", {"model": self._model, "tokens": known})
        return str(reply["content"])

    async def probe(self) -> None:
        reply = await self._client.post(_PATH, self._body(Completion([self._plain_id])))
        if not reply.get("tokens"):
            raise SetupError(f"The llama.cpp at {self._client.url} is too old to return token ids.")

    async def stream(self, request: Completion) -> AsyncGenerator[Token, None]:
        request = replace(request, max_tokens=min(request.max_tokens, self._longest_piece))
        async with (
            self._context.holding(len(request.prompt) + request.max_tokens) as waited,
            contextlib.aclosing(self._stream(request)) as tokens,
        ):
            async for token in tokens:
                token.queue_seconds = waited
                yield token

    async def choose(self, request: Completion, allowed: Mask) -> Token:
        async with self._context.holding(len(request.prompt) + 1) as waited:
            return replace(await self._choose(request, allowed), queue_seconds=waited)

    async def embed(self, token_ids: list[int]) -> list[float]:
        raise SetupError(
            "llama.cpp does not say how it pools an embedding, so its vectors may not be the "
            "model's. Serve an embedding model with vLLM or with --engine hf."
        )

    async def _stream(self, request: Completion) -> AsyncGenerator[Token, None]:
        body = self._body(request) | {"stream": True, "timings_per_token": request.is_first}
        sent: list[int] = []
        try:
            async with contextlib.aclosing(self._client.events(_PATH, body)) as events:
                async for event in events:
                    tokens = _tokens(event, request)
                    if missing := event["tokens_predicted"] - len(sent) - len(tokens):
                        runs = self._runs_before(event, missing)
                        if len(runs) != 1 or request.logprobs is not None:
                            break
                        tokens[:0] = [Token(each, None, _cached(event)) for each in runs[0]]
                    for token in tokens:
                        sent.append(token.id)
                        yield token
                    if event["stop"]:
                        return
                else:
                    raise ServerError("a stream ended before its answer")
        except GeneratorExit:
            await self._wait_for_release(body["seed"])
            raise
        # The withheld tokens are not certain, so the first is drawn again from those it can be.
        await self._wait_for_release(body["seed"])
        rest = replace(request, prompt=request.prompt + sent, is_first=False)
        candidates = [run[0] for run in runs] or self._withheld.openers
        token = await self._choose(rest, self.mask_of(candidates))
        yield replace(token, cached_tokens=_cached(event))

    async def _choose(self, request: Completion, allowed: Mask) -> Token:
        reply = await self._one_token(request, allowed)
        token = Token(reply["tokens"][0], cached_tokens=_cached(reply))
        if request.logprobs is not None:
            entries = reply.get("completion_probabilities")
            token.logprob = (
                _logprob(entries[0], request) if entries else await self._look_up(request, token.id)
            )
        return token

    async def _one_token(self, request: Completion, allowed: Mask) -> dict[str, Any]:
        bias: dict[int, float] = dict(request.sampling.logit_bias)
        # Lifting a few is a far shorter request, but a repetition penalty would scale the lift.
        if request.sampling.repetition_penalty == 1 and 2 * allowed.sum() < len(allowed):
            # A constraint may insist on a token that the checkpoint bans.
            ids = np.flatnonzero(allowed).tolist()
            bias = {each: max(bias.get(each, 0), -_LIFT / 2) + _LIFT for each in ids}
        else:  # A bias of false forbids a token.
            bias |= dict.fromkeys(np.flatnonzero(~allowed).tolist(), False)
        fields = ["tokens", "timings", "completion_probabilities"]
        body = {"n_predict": 1, "logit_bias": list(bias.items()), "response_fields": fields}
        return dict(await self._client.post(_PATH, self._body(request) | body))

    async def _look_up(self, request: Completion, token_id: int) -> Logprob:
        """Find a withheld token's log-probability among the alternatives to a plain token."""
        count = max(request.logprobs or 0, 32)
        while True:
            wider = replace(request, sampling=GREEDY, logprobs=count, is_first=False)
            reply = await self._one_token(wider, self.mask_of([self._plain_id]))
            alternatives = _logprob(reply["completion_probabilities"][0], wider).alternatives
            values = dict(alternatives)
            if token_id in values or count >= self.vocab_size:
                return Logprob(values[token_id], alternatives[: request.logprobs])
            count = min(count * 32, self.vocab_size)

    def _runs_before(self, event: dict[str, Any], count: int) -> list[list[int]]:
        if len(event["tokens"]) != 1:
            return []
        return self._withheld.runs_before(event["tokens"][0], count, event["content"])

    async def _wait_for_release(self, seed: int) -> None:
        """Wait until the server has dropped a closed stream, which is known by its seed.

        Before that, the sequence's next request would get another slot, without its cache.
        """
        path = f"/slots?{urlencode({'model': self._model})}"
        with contextlib.suppress(ServerError, TimeoutError):  # The route may be switched off.
            async with asyncio.timeout(_RELEASE_SECONDS):
                while any(
                    slot["is_processing"] and slot.get("params", {}).get("seed") == seed
                    for slot in await self._client.get(path)
                ):
                    await asyncio.sleep(_POLL_SECONDS)

    def _body(self, request: Completion) -> dict[str, Any]:
        sampling = request.sampling
        return _NEUTRAL | {
            "model": self._model,
            "prompt": request.prompt,
            "n_predict": request.max_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "seed": secrets.randbits(31) if sampling.seed is None else sampling.seed,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": self.context_length,
            "logit_bias": list(sampling.logit_bias.items()),
            "n_probs": 0 if request.logprobs is None else max(request.logprobs, 1),
            # The cache takes no salt. So a sequence that has one reuses only what it put there.
            "cache_prompt": not (request.cache_salt and request.is_first),
            "return_tokens": True,
        }


def _tokens(event: dict[str, Any], request: Completion) -> list[Token]:
    if event["stop"]:
        return []
    tokens = [Token(token_id, None, _cached(event)) for token_id in event["tokens"]]
    if request.logprobs is not None:
        for token, entry in zip(tokens, event["completion_probabilities"], strict=True):
            token.logprob = _logprob(entry, request)
    return tokens


def _logprob(entry: dict[str, Any], request: Completion) -> Logprob:
    alternatives = [(other["id"], other["logprob"]) for other in entry["top_logprobs"]]
    return Logprob(entry["logprob"], alternatives[: request.logprobs])


def _cached(reply: dict[str, Any]) -> int:
    return max(int(reply.get("timings", {}).get("cache_n", 0)), 0)
