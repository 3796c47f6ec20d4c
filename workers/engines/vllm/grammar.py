"""A Corral grammar in the form that vLLM's structured output drives.

vLLM's own backends know one end token, spell tokens by their own table, and cannot start in the
middle of an answer. With this in their place, vLLM still computes and applies the masks.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from corral.errors import InvalidRequest
from corral.protocol.wire import Submit
from corral.workers.sampling.grammar import Grammars


class RequestGrammar:
    """One request's place in its grammar. Creating it compiles the grammar.

    An exception here would end vLLM's engine. A grammar that fails calls `report` with the reason
    and rejects the next token, at which vLLM ends that request alone.
    """

    def __init__(
        self, grammars: Grammars, submit: Submit, report: Callable[[str | None], None]
    ) -> None:
        self._submit = submit
        self._report = report
        self._generated = len(submit.resume_ids)
        self._has_stopped = False
        self._fault = ""
        with self._noting_faults():
            self._matcher = grammars.matcher(submit)

    def fill_bitmask(self, bitmask: Tensor, index: int) -> None:
        """Set a bit in the row for each token that may come next."""
        row = bitmask.numpy()[index].view(np.uint32)
        if not self._fault:
            with self._noting_faults():
                self._matcher.fill_bitmask(row)
        if self._fault:
            row.fill(2**32 - 1)
        elif not self._may_stop:
            for stop in self._submit.stop_ids:
                if stop < 32 * len(row):
                    row[stop // 32] &= ~np.uint32(1 << stop % 32)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Advance past all of the tokens, or return False and stay."""
        taken = self._take(tokens)
        if taken == len(tokens) or self._has_stopped:
            self._report(None)  # What was rejected before was only a draft.
            return True
        self.rollback(taken)
        self._report(self._fault or "The answer cannot go on within its constraint.")
        return False

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """Return as many of these draft tokens as the grammar allows, without advancing."""
        taken = self._take(tokens)
        self.rollback(taken)
        return tokens[:taken]

    def rollback(self, count: int) -> None:
        if count and not self._fault:
            self._matcher.rollback(count - self._has_stopped)
            self._generated -= count
            self._has_stopped = False

    def is_terminated(self) -> bool:
        return self._has_stopped

    @property
    def _may_stop(self) -> bool:
        # A constraint that is complete outranks min_tokens.
        return self._generated >= self._submit.sampling.min_tokens or self._matcher.complete

    def _take(self, tokens: list[int]) -> int:
        """Advance past the leading tokens that are allowed, and return their number."""
        before = self._generated
        with self._noting_faults():
            for token in tokens:
                # vLLM pads drafts with -1.
                if self._fault or self._has_stopped or token < 0:
                    break
                if token in self._submit.stop_ids:
                    if not (self._matcher.satisfied and self._may_stop):
                        break
                    self._has_stopped = True
                elif not self._matcher.try_consume(token):
                    break
                self._generated += 1
        return self._generated - before

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequest as error:
            self._fault = str(error)
