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

    def __init__(self, asked: str, candidates: list[Candidate], *, waits_if_full: bool) -> None:
        self.asked = asked
        """The name in the request, which may be a route's."""
        self.current, *self._fallbacks = candidates
        self._waits_if_full = waits_if_full
        self._first_error: CorralError | None = None

    @property
    def has_fallback(self) -> bool:
        return bool(self._fallbacks)

    def settle(self) -> None:
        """Keep the current model, whatever happens to it."""
        self._fallbacks = []
        self._first_error = None

    def fall_back(self, error: CorralError) -> None:
        """Go on to the next model, or raise the error that the client is to get.

        That is the first model's, because the client has asked for no other.
        """
        if not self._is_passed_on(error):
            raise error
        self._first_error = self._first_error or error
        if not self._fallbacks:
            raise self._first_error
        self.current = self._fallbacks.pop(0)

    def _is_passed_on(self, error: CorralError) -> bool:
        if self._first_error and isinstance(error, InvalidRequest | QuotaSpent):
            return True  # This fallback cannot honour the request, or costs too much.
        if isinstance(error, Overloaded) and self._waits_if_full:
            return False
        return isinstance(error, _MODELS_FAULTS) and not isinstance(error, _NOT_THE_MODELS)
