"""The kinds of value that several sections of a cluster file have."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from corral.secret_values import check_reference


def _web_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise ValueError("should be a URL such as https://example.com, with no query")
    if "@" in parts.netloc:
        raise ValueError("should have no user or password")
    return url


def listed(value: Any) -> Any:
    """Let one value stand for a list of it."""
    return value if isinstance(value, list) else [value]


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(listed)]
Secret = Annotated[str, AfterValidator(check_reference)]
Url = Annotated[str, AfterValidator(_web_address)]


class Section(BaseModel):
    """A mapping in a cluster file."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)
