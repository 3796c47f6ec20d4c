"""Turns one submit into requests to vLLM, and their results into outputs."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, NamedTuple

from msgspec.structs import replace
from vllm import PoolingParams, SamplingParams
from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids
from vllm.inputs import mm_input, tokens_input
from vllm.sampling_params import RequestOutputKind

from corral.protocol.wire import Logprob, Output, Submit
from corral.workers.engines.base import embedding_output
from corral.workers.engines.vllm.scheduler import grammar_arguments
from corral.workers.engines.vllm.steering import (
    MAX_STOP_IDS,
    needs_steering,
    steer_by_sampling,
    steer_through,
)

_request_ids = map(str, itertools.count())


class Extras(NamedTuple):
    """What vLLM needs of a submit's adapter and images."""

    lora: Any = None
    images: dict[str, Any] | None = None


async def generate(
    llm: Any, submit: Submit, extras: Extras, priority: int
) -> AsyncIterator[Output]:
    so_far = submit.prompt_ids + submit.resume_ids
    results = _request(
        llm,
        _prompt(submit, list(so_far), extras),
        extras.lora,
        priority=priority if submit.tenant else 0,
        max_tokens=submit.max_tokens - len(submit.resume_ids),
        stop_token_ids=sorted(submit.stop_ids)[:MAX_STOP_IDS],
        logprobs=submit.logprobs,
        prompt_logprobs=None if submit.score_from is None else submit.logprobs or 0,
        **_sampling_settings(submit),
    )
    is_first = True
    async with contextlib.aclosing(results):
        async for result in results:
            output = _output(submit, result, is_first=is_first)
            is_first = False
            has_ended_here = _cut_at_stop(output, submit)
            if scores_afterwards(submit) and output.token_ids:
                output.logprobs, _ = await _force_tokens(
                    llm, submit, extras, list(so_far), output.token_ids, with_prompt=False
                )
                so_far += output.token_ids
            yield output
            if has_ended_here:
                return


def scores_afterwards(submit: Submit) -> bool:
    """Return whether an answer's tokens must be scored in a request of their own.

    Under a grammar, vLLM's log-probabilities are those among the allowed tokens alone.
    """
    return bool(submit.grammar) and submit.logprobs is not None


async def score(llm: Any, submit: Submit, extras: Extras) -> AsyncIterator[Output]:
    """Yield the one output of a submit that generates nothing, with its prompt's scores.

    vLLM scores a prompt only without its prefix cache, and only if a token fits after it. So the
    prompt's end is not sent as prompt: vLLM is forced to generate it.
    """
    output = Output(submit.id, queue_seconds=None, finish="length")
    prompt = submit.prompt_ids
    if submit.score_from is not None:
        split = submit.score_from if submit.score_from > 1 else max(len(prompt) - 1, 1)
        tail = prompt[split:]
        endings = [[*tail, token_id] for token_id in submit.score_next] or [tail]
        tasks = []
        async with asyncio.TaskGroup() as group:
            for index, ending in enumerate(filter(None, endings)):
                with_prompt = index == 0 and submit.score_from < split
                head = prompt[:split]
                forcing = _force_tokens(llm, submit, extras, head, ending, with_prompt=with_prompt)
                tasks.append(group.create_task(forcing))
        if tasks:
            (logprobs, output.cached_tokens), *others = (task.result() for task in tasks)
            for further, _ in others:
                logprobs += further[-1:]
            output.prompt_logprobs = logprobs
    yield output


async def pool(llm: Any, submit: Submit) -> AsyncIterator[Output]:
    """Yield an embedding or, for a pair of texts, a reranker's logit."""
    if submit.second_segment is None:
        params = PoolingParams(task="embed")
    else:
        second = len(submit.prompt_ids) - submit.second_segment
        # Its form differs between releases, so vLLM's own function writes it.
        compressed = compress_token_type_ids([0] * submit.second_segment + [1] * second)
        types = {"compressed_token_type_ids": compressed}
        has_types = getattr(llm.model_config.hf_config, "type_vocab_size", 0) > 1
        params = PoolingParams(
            task="classify", use_activation=False, extra_kwargs=types if has_types else None
        )
    prompt = _prompt(submit, submit.prompt_ids, Extras())
    async for result in llm.encode(prompt, params, next(_request_ids)):
        if result.finished:
            output = embedding_output(submit.id, result.outputs.data)
            output.queue_seconds = None
            yield output


def _output(submit: Submit, result: Any, *, is_first: bool) -> Output:
    delta = result.outputs[0]
    logprobs = _logprobs(delta.token_ids, delta.logprobs, submit)
    output = Output(submit.id, list(delta.token_ids), logprobs)
    if is_first:
        times = result.metrics  # vLLM keeps them only with its statistics on.
        output.queue_seconds = max(times.scheduled_ts - times.queued_ts, 0.0) if times else None
        output.cached_tokens = min(result.num_cached_tokens or 0, len(submit.prompt_ids))
        if (start := submit.score_from) is not None:
            output.prompt_logprobs = _logprobs(
                submit.prompt_ids[start:], result.prompt_logprobs[start:], submit
            )
    if delta.finish_reason in ("stop", "length"):
        output.finish = delta.finish_reason
    elif submit.grammar and isinstance(delta.stop_reason, str):
        return Output(submit.id, finish="invalid", error=delta.stop_reason)
    elif delta.finish_reason:
        output.finish, output.error = "error", f"vLLM ended the request: {delta.finish_reason}."
    return output


def _cut_at_stop(output: Output, submit: Submit) -> bool:
    """End an output at a stop id for which vLLM had no room. Return whether it has one."""
    if len(submit.stop_ids) <= MAX_STOP_IDS:
        return False
    for count, token_id in enumerate(output.token_ids, 1):
        if token_id in submit.stop_ids:
            output.token_ids = output.token_ids[:count]
            output.logprobs = output.logprobs[:count]
            output.finish = "stop"
            return True
    return False


async def _force_tokens(
    llm: Any,
    submit: Submit,
    extras: Extras,
    prompt: list[int],
    tokens: list[int],
    *,
    with_prompt: bool,
) -> tuple[list[Logprob], int]:
    """Force vLLM to generate `tokens`. Return their scores and the count of cached tokens."""
    alternatives = submit.logprobs or 0
    logprobs = list[Logprob]()
    cached = 0
    async for result in _request(
        llm,
        _prompt(submit, prompt, extras),
        extras.lora,
        max_tokens=len(tokens),
        temperature=0,
        logprobs=alternatives,
        prompt_logprobs=alternatives if with_prompt else None,
        extra_args=steer_through(prompt, tokens),
    ):
        if with_prompt and not logprobs:
            logprobs = _logprobs(prompt[1:], result.prompt_logprobs[1:], submit)
        logprobs += _logprobs(result.outputs[0].token_ids, result.outputs[0].logprobs, submit)
        cached = result.num_cached_tokens or cached
    return logprobs, cached


def _sampling_settings(submit: Submit) -> dict[str, Any]:
    """Return the fields of `SamplingParams` that decide how a submit's tokens are chosen."""
    extra_args = {}
    if submit.grammar:
        extra_args = grammar_arguments(submit)
        # The grammar sees to `min_tokens`, since only it knows when nothing but a stop can follow.
        submit = replace(submit, grammar=None, sampling=replace(submit.sampling, min_tokens=0))
    if needs_steering(submit):
        return {"temperature": 0, "extra_args": extra_args | steer_by_sampling(submit)}
    sampling = submit.sampling
    least = min(sampling.min_tokens, submit.max_tokens) - len(submit.resume_ids)
    return {
        "temperature": 0 if sampling.is_greedy else sampling.temperature,
        # vLLM has no top_p of 0; both keep the likeliest token alone.
        "top_k": sampling.top_k if sampling.top_p else 1,
        "top_p": sampling.top_p or 1,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": sampling.logit_bias or None,
        "min_tokens": max(least, 0),
        "extra_args": extra_args,
    }


def _prompt(submit: Submit, token_ids: list[int], extras: Extras) -> Any:
    salt = submit.cache_salt or None
    if extras.images:
        return mm_input(token_ids, **extras.images, cache_salt=salt)
    return tokens_input(token_ids, cache_salt=salt)


def _request(
    llm: Any, prompt: Any, lora: Any, priority: int = 0, **settings: Any
) -> AsyncGenerator[Any, None]:
    # The submit's stop ids are all that there are, so vLLM's own EOS is ignored.
    params = SamplingParams(
        ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA, **settings
    )
    results: AsyncGenerator[Any, None] = llm.generate(
        prompt, params, next(_request_ids), priority=priority, lora_request=lora
    )
    return results


def _logprobs(token_ids: list[int], positions: Any, submit: Submit) -> list[Logprob]:
    """Convert vLLM's log-probabilities, which mix the actual token in with the likeliest."""
    logprobs = []
    for token_id, position in zip(token_ids, positions or (), strict=bool(positions)):
        ranked = sorted(
            ((other, entry.logprob) for other, entry in position.items()), key=lambda pair: -pair[1]
        )
        logprobs.append(Logprob(position[token_id].logprob, ranked[: submit.logprobs or 0]))
    return logprobs
