"""The model that a request is with, and the fallbacks that it has left."""

from corral.errors import (
    ContextLengthExceeded,
    CorralError,
    HelperFailed,
    InvalidRequest,
    ModelNotFound,
    Overloaded,
    QuotaSpent,
    StoreUnavailable,
    Unavailable,
    WorkerFailed,
)
from corral.gateway.accounts.permissions import Candidate

_MODELS_FAULTS = Unavailable, Overloaded, WorkerFailed, ContextLengthExceeded, ModelNotFound
_NOT_THE_MODELS = QuotaSpent, StoreUnavailable, HelperFailed


class ModelChoice:
    """Goes through a request's candidates in order, until one of them begins to answer."""

    def __init__(self, asked: str, candidates: list[Candidate], *, is_job: bool) -> None:
        self.asked = asked
        """The name in the request, which may be a route's."""
        self.current, *self._fallbacks = candidates
        self._is_job = is_job
        self._error: CorralError | None = None
        """What the client is to get if no model answers."""

    @property
    def has_fallback(self) -> bool:
        return bool(self._fallbacks)

    def settle(self) -> None:
        """Keep the current model, whatever happens to it."""
        self._fallbacks = []
        self._error = None

    def fall_back(self, error: CorralError) -> None:
        """Go on to the next model, or raise the error that the client is to get.

        That is the first model's, because the client has asked for no other. A job gets one that
        it can wait out, if there was one.
        """
        if not self._is_passed_on(error):
            raise error
        if not self._error or (self._is_job and _may_pass(error) and not _may_pass(self._error)):
            self._error = error
        if not self._fallbacks:
            raise self._error
        self.current = self._fallbacks.pop(0)

    def _is_passed_on(self, error: CorralError) -> bool:
        if self._error and isinstance(error, InvalidRequest | QuotaSpent):
            return True  # This fallback cannot honour the request, or costs too much.
        if isinstance(error, Overloaded) and self._is_job:
            return False  # It has time, and may have a million lines to pay a provider for.
        return isinstance(error, _MODELS_FAULTS) and not isinstance(error, _NOT_THE_MODELS)


def _may_pass(error: CorralError) -> bool:
    """Return whether a later attempt may be spared an error."""
    if isinstance(error, QuotaSpent):
        return error.is_retryable
    return isinstance(error, Unavailable | Overloaded)
