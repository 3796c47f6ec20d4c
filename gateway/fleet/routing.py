"""Chooses the worker for each sequence."""

import itertools
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

from corral.protocol.wire import Submit
from corral.settings import Routing

_CHUNK = 32
# Bounds a gateway's memory at about 3 MB for each worker.
_MAX_CHUNKS = 2**15


class PrefixIndex:
    """The prefixes that this gateway has sent to one worker, as a guess at that worker's cache."""

    def __init__(self) -> None:
        self.last_turn = -1
        self._chunks: OrderedDict[int, None] = OrderedDict()

    def held(self, keys: list[int]) -> int:
        """Return how many leading tokens of a prompt the worker probably has cached.

        A prompt's end is forgotten before its start, so a binary search finds the boundary.
        """
        return _CHUNK * bisect_left(keys, True, key=lambda key: key not in self._chunks)

    def add(self, keys: list[int], cache_tokens: int) -> None:
        """Record a prompt's chunks, and forget the oldest beyond what the cache can hold."""
        capacity = min(cache_tokens // _CHUNK, _MAX_CHUNKS)
        for key in reversed(keys[:capacity]):
            self._chunks[key] = None
            self._chunks.move_to_end(key)
        while len(self._chunks) > capacity:
            self._chunks.popitem(last=False)


class Candidate(Protocol):
    """What the router needs to know of a worker."""

    prefixes: PrefixIndex

    @property
    def queue_depth(self) -> int: ...

    @property
    def cache_tokens(self) -> int: ...


C = TypeVar("C", bound=Candidate)


class Router:
    """Chooses among workers by a policy: in turn, by load, or by cached prefix and then load."""

    def __init__(self, policy: Routing) -> None:
        self._policy = policy
        self._turns = itertools.count()

    def choose(self, candidates: Sequence[C], prompt_ids: list[int], salt: str = "") -> C:
        keys = _keys(prompt_ids, salt) if self._policy == "prefix" else []
        if self._policy == "round-robin":
            chosen = min(candidates, key=lambda candidate: candidate.prefixes.last_turn)
        else:
            if keys and len(candidates) > 1:
                candidates = _with_longest_prefix(candidates, keys)
            chosen = min(
                candidates,
                key=lambda candidate: (candidate.queue_depth, candidate.prefixes.last_turn),
            )
        chosen.prefixes.last_turn = next(self._turns)
        chosen.prefixes.add(keys, chosen.cache_tokens)
        return chosen


def routed_ids(submit: Submit) -> list[int]:
    """Return a prompt's ids, with the first of each image's replaced by a number for its file."""
    ids = list(submit.prompt_ids) if submit.images else submit.prompt_ids
    for image in submit.images:
        ids[image.start] = hash(image.digest)
    return ids


def _with_longest_prefix(candidates: Sequence[C], keys: list[int]) -> list[C]:
    """Return the candidates with about the longest cached prefix, leaving out very busy ones."""
    tolerable = min(candidate.queue_depth for candidate in candidates) * 3 // 2 + 8
    held = [(c.prefixes.held(keys), c) for c in candidates if c.queue_depth <= tolerable]
    # A short system prompt in common is no reason to send every new chat to one worker.
    enough = max(tokens for tokens, _ in held) - max(_CHUNK, len(keys) * _CHUNK // 8)
    return [candidate for tokens, candidate in held if tokens >= enough]


def _keys(ids: list[int], salt: str) -> list[int]:
    """Return a key for each whole chunk, which stands for all tokens up to that chunk's end."""
    chunks = zip(*[iter(ids)] * _CHUNK, strict=False)
    keys = itertools.accumulate(
        map(hash, chunks), lambda before, chunk: hash((before, chunk)), initial=hash(salt)
    )
    return list(keys)[1:]
