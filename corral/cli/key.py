"""`corral key`: make an API key."""

import secrets
import sys
from pathlib import Path
from typing import Annotated

import typer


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
    from corral.gateway.accounts.key_file import add_key
    from corral.gateway.accounts.keys import digest

    secret = f"corral-{secrets.token_urlsafe(32)}"
    entry = {
        "name": name,
        "sha256": digest(secret),
        "models": model,
        "requests": requests,
        "tokens": tokens,
    }
    add_key(keys, entry)
    print(secret)
    print(f"Added {name} to {keys}. The key is shown only this once.", file=sys.stderr)
