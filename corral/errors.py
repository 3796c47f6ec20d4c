"""Every failure that Corral explains to a person or a client."""

import json


class CorralError(Exception):
    """A failure whose message gives the cause and, where there is one, the remedy."""

    status = 500
    code = "internal_error"
    retry_after: int | None = None

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class SetupError(CorralError):
    """A command cannot start, or cannot go on."""

    @classmethod
    def missing_extra(cls, feature: str, extra: str) -> "SetupError":
        return cls(
            f"{feature} needs the {extra} extra. In Corral's folder, run: pip install '.[{extra}]'"
        )


class InvalidRequest(CorralError):
    """The request is malformed, or exceeds a limit."""

    status = 400
    code = "invalid_request"


class ContextLengthExceeded(InvalidRequest):
    """The request does not fit the model's context."""

    code = "context_length_exceeded"


class BodyTooLarge(InvalidRequest):
    """The request's body is larger than the gateway accepts."""

    status = 413
    code = "body_too_large"


class BodyTimedOut(InvalidRequest):
    """The request's body stopped coming, or came too slowly."""

    status = 408
    code = "request_timeout"


class StorageFull(InvalidRequest):
    """The key stores as much as it may."""

    status = 413
    code = "storage_full"


class Unauthorized(CorralError):
    """The API key or the session is missing or not valid."""

    status = 401
    code = "invalid_api_key"


class SignInFailed(CorralError):
    """A person has come back from their provider, and cannot be given a session."""

    status = 403
    code = "sign_in_failed"


class Forbidden(CorralError):
    """The API key may not use this model or route."""

    status = 403
    code = "model_not_allowed"


class RouteForbidden(Forbidden):
    """The API key's role does not include this route."""

    code = "route_not_allowed"


class NotInTeam(Forbidden):
    """A person is in none of the cluster file's teams, or a key's team is not there."""

    code = "not_in_team"


class HostForbidden(Forbidden):
    """A server without keys does not answer under this name."""

    code = "host_not_allowed"


class OriginForbidden(Forbidden):
    """A server without keys does not answer another site's page."""

    code = "origin_not_allowed"


class NotFound(CorralError):
    """What the request refers to does not exist."""

    status = 404
    code = "not_found"


class ModelNotFound(NotFound):
    """No model has the requested name."""

    code = "model_not_found"


class Conflict(CorralError):
    """What the request refers to is in a state that rules it out."""

    status = 409
    code = "conflict"


class RevisionConflict(CorralError):
    """A worker's model name is already served in another revision."""

    status = 409
    code = "revision_conflict"


class NameInUse(CorralError):
    """A model's name cannot be forgotten, because it has a worker."""

    status = 409
    code = "model_in_use"

    @classmethod
    def by(cls, name: str, worker_id: str) -> "NameInUse":
        return cls(
            f"{name} still has the worker {worker_id}. Stop it first; one that was killed stays "
            "listed for a few seconds.",
            param="model",
        )


class InvalidOutput(CorralError):
    """The model's output breaks a part of its schema that no grammar can enforce."""

    status = 422
    code = "invalid_output"


class Overloaded(CorralError):
    """There is no capacity for the request now. The client may retry."""

    status = 429
    code = "overloaded"
    retry_after = 1


class QuotaSpent(Overloaded):
    """The API key has used up a quota."""

    code = "rate_limit_exceeded"
    is_retryable = True
    """False for a request that needs more than the whole quota."""


class WorkerFailed(CorralError):
    """A worker could not finish the request."""

    status = 502
    code = "worker_failed"


class ProviderFailed(WorkerFailed):
    """A provider did not give a whole answer."""

    code = "provider_failed"


class ProviderBroken(ProviderFailed):
    """A provider answered with an error of its own, which may soon pass."""


class Unavailable(CorralError):
    """A model or service cannot answer for now. The client may retry."""

    status = 503
    code = "model_unavailable"
    retry_after = 2


class ProviderUnreachable(Unavailable):
    """No connection to a provider could be made. The request is not the cause, so a job waits."""

    status = ProviderFailed.status
    code = ProviderFailed.code


class ModelReplaced(Unavailable):
    """A name has passed to another revision, so a request that had not begun must be made anew."""


class StoreUnavailable(Unavailable):
    """The store of shared state does not answer."""

    code = "store_unavailable"


class CommitUnconfirmed(StoreUnavailable):
    """The database failed in the middle of a commit, so the write may have been made."""


class HelperFailed(Unavailable):
    """One of the gateway's helper processes crashed on the request."""


class CompilerFailed(HelperFailed):
    """The process that compiles constraints crashed."""

    code = "compiler_failed"


def quote(value: object, width: int = 80) -> str:
    """Return a value as JSON for an error message, cut short however long the value is."""
    text = json.dumps(
        value[:width] if isinstance(value, str | list) else value, ensure_ascii=False, default=str
    )
    return text if len(text) <= width else f"{text[:width]}…"


def first_line(error: BaseException | str) -> str:
    """Return the first line of an error. A library's message often runs to a page."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
