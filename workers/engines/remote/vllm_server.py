"""`vllm serve`, through `/v1/completions` with token ids in and out."""

import asyncio
import contextlib
import heapq
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from corral.errors import SetupError
from corral.protocol.wire import Logprob
from corral.workers.engines.remote.client import Client, ServerError
from corral.workers.engines.remote.server import Completion, Mask, RemoteServer, Token

_PATH = "/v1/completions"
# With more allowed ids or biases than this, vLLM's model runner raises, and that ends the server.
_MAX_LISTED_IDS = 1024
# vLLM cuts every bias to this.
_STRONGEST_BIAS = 100
# vLLM refuses more. The worker ends a stream at the others.
_MAX_STOP_IDS = 128
_MAX_REDRAWS = 24


class VllmServer(RemoteServer):
    """A vLLM server.

    Its structured output is not used. That knows one stop id and cannot start in the middle of an
    answer, and by default a server keeps the backend of its first constrained request for all.
    """

    kind = "vLLM"
    max_num_seqs = 256
    penalizes_answer_alone = True

    def __init__(self, client: Client, model: str, context_length: int, vocab_size: int) -> None:
        self._client = client
        self._model = model
        self.context_length = context_length
        self.vocab_size = vocab_size
        self.lacks = {"large_logit_bias", "cutoffs"}
        self._counts_cached = False
        client.reuses_connections = True

    async def detokenize(self, token_ids: list[int]) -> str:
        reply = await self._client.post("/detokenize", {"model": self._model, "tokens": token_ids})
        return str(reply["prompt"])

    async def probe(self) -> None:
        request = Completion([0])
        reply = await self._client.post(_PATH, self._body(request))
        if not (token_ids := reply["choices"][0].get("token_ids")):
            raise SetupError(f"The vLLM at {self._client.url} is too old to return token ids.")
        self.cache_tokens = await self._read_cache_size()
        self._counts_cached = bool(self.cache_tokens and _cached_tokens(reply) is not None)
        # With speculative decoding, vLLM refuses these two.
        if not await self._try(request, logit_bias={0: 1}, min_p=0.5, temperature=1):
            self.lacks |= {"logit_bias", "min_p", "continued_penalties"}
        # Under another --logprobs-mode, a forced token is certain, or the values are logits.
        unlikely = int(token_ids[0] == 0)
        token = await self._try(replace(request, logprobs=1), allowed_token_ids=[unlikely])
        if not (token and token.logprob and _is_raw(token.logprob)):
            self.lacks.add("logprobs")

    async def stream(self, request: Completion) -> AsyncGenerator[Token, None]:
        cached = 0
        if request.is_first and self._counts_cached:
            # A stream tells this only at its end. It then finds the prompt in the cache.
            alone = Completion(request.prompt, cache_salt=request.cache_salt)
            cached = (await self._one_token(alone)).cached_tokens
        body = self._body(request) | {"stream": True}
        finish = None
        async with contextlib.aclosing(self._client.events(_PATH, body)) as events:
            async for event in events:
                for choice in event["choices"]:
                    finish = choice.get("finish_reason")
                    for token in _tokens(choice, request):
                        token.cached_tokens, cached = cached, 0
                        yield token
        if finish not in ("stop", "length"):
            raise ServerError("a stream ended before its answer")

    async def choose(self, request: Completion, allowed: Mask) -> Token:
        ids = np.flatnonzero(allowed).tolist()
        if len(ids) <= _MAX_LISTED_IDS:
            return await self._one_token(request, allowed_token_ids=ids)
        return await self._redraw(request, allowed) or await self._tournament(request, ids)

    async def score(self, request: Completion, start: int) -> list[Token]:
        prompt = request.prompt
        if start > 1 or len(prompt) < 2:
            return await super().score(request, start)
        # vLLM scores a prompt only if a token fits after it, so the last is forced as that token.
        body = self._body(replace(request, prompt=prompt[:-1]))
        body |= {"prompt_logprobs": request.logprobs, "allowed_token_ids": prompt[-1:]}
        (choice,) = (await self._client.post(_PATH, body))["choices"]
        tokens = []
        for token_id, entries in zip(prompt[1:-1], choice["prompt_logprobs"][1:], strict=True):
            values = {int(other): entry["logprob"] for other, entry in entries.items()}
            tokens.append(Token(token_id, _logprob(values[token_id], values.items(), request)))
        return tokens + _tokens(choice, request)

    async def embed(self, token_ids: list[int]) -> list[float]:
        body = {"model": self._model, "input": [token_ids], "encoding_format": "float"}
        return list((await self._client.post("/v1/embeddings", body))["data"][0]["embedding"])

    async def _redraw(self, request: Completion, allowed: Mask) -> Token | None:
        """Draw until a token is allowed, with a bias against each that was not. May give up."""
        if "logit_bias" in self.lacks:
            return None
        bias = request.sampling.logit_bias
        refused = np.flatnonzero(~allowed).tolist()
        if len(refused) + len(bias) > _MAX_LISTED_IDS:
            refused = [token_id for token_id in bias if not allowed[token_id]]
        for _ in range(_MAX_REDRAWS):
            against = _within_limit(bias | dict.fromkeys(refused, -_STRONGEST_BIAS))
            token = await self._one_token(request, logit_bias=against)
            if token.id < len(allowed) and allowed[token.id]:
                return token
            refused.append(token.id)
        return None

    async def _tournament(self, request: Completion, ids: list[int]) -> Token:
        """Sample a token from each part of the ids that vLLM can take, and then one of those."""
        parts = [ids[at : at + _MAX_LISTED_IDS] for at in range(0, len(ids), _MAX_LISTED_IDS)]
        results = await asyncio.gather(
            *(self._one_token(request, allowed_token_ids=part) for part in parts),
            return_exceptions=True,
        )
        winners = []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            winners.append(result.id)
        return await self._one_token(request, allowed_token_ids=winners)

    async def _one_token(self, request: Completion, **fields: Any) -> Token:
        reply = await self._client.post(_PATH, self._body(request) | fields | {"max_tokens": 1})
        if not (tokens := _tokens(reply["choices"][0], request)):
            raise ServerError("a request ended before its token")
        tokens[0].cached_tokens = _cached_tokens(reply) or 0
        return tokens[0]

    async def _try(self, request: Completion, **fields: Any) -> Token | None:
        try:
            return await self._one_token(request, **fields)
        except ServerError as error:
            if error.is_refusal:
                return None
            raise

    async def _read_cache_size(self) -> int:
        """Return the tokens that the prefix cache holds, or 0 if it is off or not reported."""
        with contextlib.suppress(ServerError, ValueError, KeyError):
            for family in text_string_to_metric_families(await self._client.get_text("/metrics")):
                for sample in family.samples if family.name == "vllm:cache_config_info" else ():
                    if sample.labels["enable_prefix_caching"] == "True":
                        blocks, size = sample.labels["num_gpu_blocks"], sample.labels["block_size"]
                        return int(blocks) * int(size)
        return 0

    def _body(self, request: Completion) -> dict[str, Any]:
        """Return a request's JSON. It names every setting for which a server has a default."""
        sampling = request.sampling
        stop_ids = sorted(stop for stop in request.stop_ids if stop < self.vocab_size)
        return {
            "model": self._model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "seed": sampling.seed,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": _within_limit(sampling.logit_bias) or None,
            "ignore_eos": True,
            "stop_token_ids": stop_ids[:_MAX_STOP_IDS],
            "logprobs": request.logprobs,
            "cache_salt": request.cache_salt or None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }


def _within_limit(bias: dict[int, float]) -> dict[int, float]:
    """Keep the strongest biases. Only the engine's own additions can make too many."""
    return dict(heapq.nlargest(_MAX_LISTED_IDS, bias.items(), key=lambda pair: abs(pair[1])))


def _tokens(choice: dict[str, Any], request: Completion) -> list[Token]:
    tokens = [Token(token_id) for token_id in choice.get("token_ids") or ()]
    if tokens and request.logprobs is not None:
        values, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        for token, value, top in zip(tokens, values, tops, strict=True):
            others = ((int(key.removeprefix("token_id:")), each) for key, each in top.items())
            token.logprob = _logprob(value, others, request)
    return tokens


def _logprob(value: float, others: Iterable[tuple[int, float]], request: Completion) -> Logprob:
    """vLLM mixes the actual token in with the likeliest."""
    return Logprob(value, sorted(others, key=lambda pair: -pair[1])[: request.logprobs])


def _is_raw(unlikely: Logprob) -> bool:
    return all(unlikely.value <= value < 0 for _, value in unlikely.alternatives)


def _cached_tokens(reply: dict[str, Any]) -> int | None:
    """A server reports these only with --enable-prompt-tokens-details."""
    details: dict[str, int] = reply["usage"].get("prompt_tokens_details") or {}
    return details.get("cached_tokens")
