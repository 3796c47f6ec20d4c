"""The ways in which a call to a gateway fails."""

from corral.errors import CorralError, SetupError


class Refused(CorralError):
    """The gateway sent an error, as its reply or in the middle of a stream."""

    def __init__(
        self, message: str, code: str, http_status: int | None, param: str | None = None
    ) -> None:
        super().__init__(message, param=param)
        self.code = code
        self.http_status = http_status
        """None if the error came in the middle of a stream."""


class Unreachable(SetupError):
    """No connection could be made."""


class UnexpectedReply(SetupError):
    """The reply is not one that a gateway would send."""

    def __init__(self, url: str, failure: str | None = None) -> None:
        super().__init__(f"{url} does not answer as a Corral gateway. Check --url.")
        self.failure = failure
        """The status and its reason, if the reply was an error."""


class ConnectionBroken(CorralError):
    """The connection ended, or fell silent, before the reply was whole."""


class StreamCut(CorralError):
    """A stream ended properly as HTTP, but without its closing event."""
