"""`corral key`: make an API key."""

import secrets
import sys
from pathlib import Path
from typing import Annotated

import typer

from corral.errors import SetupError


def key(
    name: Annotated[str, typer.Argument(help="Whose it is. Logs show this.")],
    keys: Annotated[Path, typer.Option(help="The key file to add it to.")],
    model: Annotated[
        list[str] | None, typer.Option(help="A model that it may use. Default: all.")
    ] = None,
    requests: Annotated[str | None, typer.Option(help="A quota, such as 60/minute.")] = None,
    tokens: Annotated[str | None, typer.Option(help="A quota, such as 1000000/day.")] = None,
) -> None:
    """Print a new API key, and add its hash to a key file."""
    import msgspec

    from corral.gateway.accounts.keys import KeyFile, digest

    secret = f"corral-{secrets.token_urlsafe(32)}"
    listed = msgspec.to_builtins(KeyFile.read(keys).keys or []) if keys.exists() else []
    entry = {
        "name": name,
        "sha256": digest(secret),
        "models": model,
        "requests": requests,
        "tokens": tokens,
    }
    try:
        content = msgspec.yaml.encode(
            msgspec.convert({"version": 1, "keys": [*listed, entry]}, KeyFile)
        )
        # In one step, because running gateways read it.
        draft = keys.with_name(f".{keys.name}.new")
        draft.write_bytes(_keeping_comments(keys, content))
        if keys.exists():
            draft.chmod(keys.stat().st_mode)
        draft.replace(keys.resolve())
    except (msgspec.ValidationError, OSError) as error:
        raise SetupError(f"Cannot add {name} to {keys}: {error}.") from error
    print(secret)
    print(f"Added {name} to {keys}. The key is shown only this once.", file=sys.stderr)


def _keeping_comments(path: Path, rewritten: bytes) -> bytes:
    """The old text plus the new entry, if that means the same as the rewritten file."""
    import contextlib

    import msgspec

    old, wanted = path.read_bytes() if path.exists() else b"", msgspec.yaml.decode(rewritten)
    entry = msgspec.yaml.encode(wanted["keys"][-1:]).splitlines(keepends=True)
    for indent in (b"", b"  ", b"    "):
        appended = old.rstrip() + b"\n" + b"".join(indent + line for line in entry)
        with contextlib.suppress(msgspec.DecodeError):
            if msgspec.yaml.decode(appended) == wanted:
                return appended
    return rewritten
