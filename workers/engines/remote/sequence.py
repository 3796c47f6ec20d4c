"""Runs one sequence on a server, and holds it to Corral's stops, penalties and grammar.

Each token is checked as it comes. At one that may not come next, the stream is closed, the server
is asked for one of those that may, and a new stream goes on from there.
"""

import asyncio
import contextlib
import hashlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

import msgspec
import numpy as np

from corral.errors import InvalidRequest
from corral.protocol.wire import Logprob, Output, Sampling, Submit
from corral.workers.engines.remote.client import ServerError
from corral.workers.engines.remote.server import Completion, Mask, RemoteServer, Token
from corral.workers.sampling.grammar import Matcher
from corral.workers.sampling.history import apply_only_at_first, next_biases

# Where no more tokens than this may come, a free stream would likely be refused at once.
_FEW_TOKENS = 1024
_AGAINST_STOPS = -100.0


class RemoteSequence:
    """One submit's run. It hands its outputs to `emit`, the last of them with a finish."""

    def __init__(
        self,
        server: RemoteServer,
        submit: Submit,
        matcher: Matcher | None,
        emit: Callable[[Output], None],
    ) -> None:
        self._server = server
        self._submit = submit
        self._matcher = matcher
        self._emit = emit
        self._stop_ids = [stop for stop in submit.stop_ids if stop < server.vocab_size]
        self._answer = list(submit.resume_ids)
        self._output = Output(submit.id)
        """What has not been emitted yet."""
        self._is_first = True
        self._allowed: Mask | None = None
        """The tokens that may come next, or None for all."""

    async def run(self) -> None:
        await self._score_prompt()
        if len(self._answer) >= self._submit.max_tokens:
            self._output.finish = "length"
            self._emit(self._output)
            return
        await self._update_allowed([])
        was_refused = False
        while not self._output.finish:
            allowed = self._allowed
            if (forced := self._forced_token()) is not None:
                await self._accept(Token(forced), is_forced=True)
            elif allowed is not None and (was_refused or allowed.sum() <= _FEW_TOKENS):
                token = await self._server.choose(self._request(), allowed)
                if not self._allows(token):
                    raise ServerError("it chose a token that it was told not to", 200)
                await self._accept(token)
            else:
                was_refused = not await self._follow(self._server.stream(self._request()))
                continue
            was_refused = False

    async def _score_prompt(self) -> None:
        submit = self._submit
        if submit.score_from is None:
            return
        request = Completion(
            submit.prompt_ids,
            logprobs=submit.logprobs or 0,
            cache_salt=submit.cache_salt,
            is_first=True,
        )
        tokens = await self._server.score(request, submit.score_from)
        for token_id in submit.score_next:
            following = replace(request, logprobs=0, is_first=not tokens)
            tokens.append(await self._server.force(following, token_id))
        if tokens:
            self._note_cached(tokens[0])
        self._output.prompt_logprobs = [_logprob_of(token) for token in tokens]

    async def _follow(self, stream: AsyncGenerator[Token, None]) -> bool:
        """Accept a stream's tokens. Return False if one of them was refused."""
        before = len(self._answer)
        async with contextlib.aclosing(stream):
            async for token in stream:
                self._note_cached(token)
                if not self._allows(token):
                    return False
                await self._accept(token)
                if self._output.finish:
                    break
        if len(self._answer) == before:
            raise ServerError("a stream had no token")
        return True

    def _allows(self, token: Token) -> bool:
        if type(token.id) is not int or not 0 <= token.id < self._server.vocab_size:
            raise ServerError(f"it sent {token.id!r} as a token id", 200)
        allowed = self._allowed
        return allowed is None or (token.id < len(allowed) and bool(allowed[token.id]))

    async def _accept(self, token: Token, *, is_forced: bool = False) -> None:
        submit, output = self._submit, self._output
        self._answer.append(token.id)
        output.token_ids.append(token.id)
        if submit.logprobs is not None:
            output.logprobs = [*output.logprobs, _logprob_of(token)]
        if not is_forced:
            self._note_cached(token)
        if token.id in submit.stop_ids:
            output.finish = "stop"
        elif len(self._answer) == submit.max_tokens:
            output.finish = "length"
        if output.finish:
            self._emit(output)
            return
        # Forced tokens wait for the server's next, since the first output has its cached count.
        if not is_forced:
            self._emit(output)
            self._output = Output(submit.id)
        await self._update_allowed([token.id])

    def _note_cached(self, token: Token) -> None:
        if self._is_first:
            self._is_first = False
            self._output.queue_seconds = token.queue_seconds
            self._output.cached_tokens = min(token.cached_tokens, len(self._submit.prompt_ids))

    async def _update_allowed(self, accepted: list[int]) -> None:
        is_early = len(self._answer) < self._submit.sampling.min_tokens
        if self._matcher:
            self._allowed = await asyncio.to_thread(_advance, self._matcher, accepted)
            # A constraint that is complete outranks min_tokens.
            is_early &= not self._matcher.complete
            may_stop = self._matcher.satisfied and not is_early
            self._allowed[self._stop_ids] = may_stop
            if not self._allowed.any():
                raise InvalidRequest("The answer cannot go on within its constraint.")
        else:
            self._allowed = ~self._server.mask_of(self._stop_ids) if is_early else None

    def _forced_token(self) -> int | None:
        """Return the next token if there is no choice, and the server need not score it."""
        if self._allowed is None or self._submit.logprobs is not None:
            return None
        if self._matcher and self._matcher.complete and self._stop_ids:
            return min(self._stop_ids)
        return int(self._allowed.argmax()) if self._allowed.sum() == 1 else None

    def _request(self) -> Completion:
        """Return the request for as many further tokens as one set of settings is right for."""
        submit, generated = self._submit, len(self._answer)
        sampling, max_tokens = self._sampling(), submit.max_tokens - generated
        bias = dict(sampling.logit_bias)
        if sampling.rules and not (generated and apply_only_at_first(sampling.rules)):
            tokens, size = np.array(submit.prompt_ids + self._answer), self._server.vocab_size
            further = next_biases(sampling.rules, tokens, len(submit.prompt_ids), size)
            for token_id, amount in further.items():
                bias[token_id] = bias.get(token_id, 0) + amount
            max_tokens = 1
        presence, frequency = sampling.presence_penalty, sampling.frequency_penalty
        if (presence or frequency) and (generated or not self._server.penalizes_answer_alone):
            # The server cannot tell the answer from the prompt, so each token gets its own biases.
            for token_id, count in Counter(self._answer).items():
                bias[token_id] = bias.get(token_id, 0) - presence - frequency * count
            presence, frequency, max_tokens = 0, 0, 1
        is_early = generated < sampling.min_tokens and self._stop_ids and not self._matcher
        if is_early and "logit_bias" not in self._server.lacks:
            bias |= dict.fromkeys(self._stop_ids, _AGAINST_STOPS)
            max_tokens = min(max_tokens, sampling.min_tokens - generated)
        return Completion(
            submit.prompt_ids + self._answer,
            max_tokens,
            msgspec.structs.replace(
                sampling, logit_bias=bias, presence_penalty=presence, frequency_penalty=frequency
            ),
            submit.stop_ids,
            submit.logprobs,
            submit.cache_salt,
            self._is_first,
        )

    def _sampling(self) -> Sampling:
        sampling = self._submit.sampling
        # A top_p of 0 keeps the likeliest token alone.
        if sampling.is_greedy or not sampling.top_p:
            return msgspec.structs.replace(
                sampling, temperature=0, top_k=0, top_p=1, min_p=0, seed=None
            )
        if sampling.seed is None:
            return sampling
        # With the same seed, every request of an answer would draw the same numbers.
        digest = hashlib.sha256(f"{sampling.seed} {len(self._answer)}".encode()).digest()
        return msgspec.structs.replace(sampling, seed=int.from_bytes(digest[:4]) >> 1)


def _advance(matcher: Matcher, token_ids: list[int]) -> Mask:
    matcher.consume(token_ids)
    return np.frombuffer(matcher.allowed(), np.uint8).astype(np.bool_)


def _logprob_of(token: Token) -> Logprob:
    assert token.logprob, "the request asked for log-probabilities"
    # Checked here, because a gateway drops its whole link at a message that it cannot decode.
    return msgspec.convert(msgspec.structs.astuple(token.logprob), Logprob)
