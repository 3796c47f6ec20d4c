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
    status = 400
    code = "invalid_request"


class ContextLengthExceeded(InvalidRequest):
    code = "context_length_exceeded"


class BodyTooLarge(InvalidRequest):
    status = 413
    code = "body_too_large"


class Unauthorized(CorralError):
    status = 401
    code = "invalid_api_key"


class Forbidden(CorralError):
    status = 403
    code = "model_not_allowed"


class NotFound(CorralError):
    status = 404
    code = "not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"


class RevisionConflict(CorralError):
    status = 409
    code = "revision_conflict"


class Overloaded(CorralError):
    status = 429
    code = "overloaded"
    retry_after = 1


class QuotaSpent(Overloaded):
    code = "rate_limit_exceeded"


class WorkerFailed(CorralError):
    status = 502
    code = "worker_failed"


class Unavailable(CorralError):
    status = 503
    code = "model_unavailable"
    retry_after = 2


class StoreUnavailable(Unavailable):
    code = "store_unavailable"


def quote(value: object, width: int = 80) -> str:
    """Spell a value for an error message, which must stay short however long the value is."""
    text = json.dumps(
        value[:width] if isinstance(value, str | list) else value, ensure_ascii=False, default=str
    )
    return text if len(text) <= width else f"{text[:width]}…"


def first_line(error: BaseException | str) -> str:
    """The gist of a library's error, which often runs to a page."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
