"""Asks a gateway whether it serves the models that a new key is limited to."""

import asyncio
import time
from http import HTTPStatus

from corral.cli.calls import client_for
from corral.client.errors import Refused, UnexpectedReply, Unreachable
from corral.errors import CorralError, SetupError, quote

_ANSWER_SECONDS = 4
# A gateway reads a changed key file within a second.
_RELOAD_SECONDS = 1.5
_RETRY_SECONDS = 0.3


async def check_models(names: list[str], url: str, api_key: str | None, new_key: str) -> list[str]:
    """Return a warning for each name that is not served, or one that they could not be checked."""
    names = [name for name in names if name != "*"]
    answers: list[set[str]] = []
    failures: list[CorralError] = []
    # A key is shown only its own models, so the new key may see a name that --api-key does not.
    for key in filter(None, (api_key, new_key)):
        try:
            answers.append(await _listed_models(url, key, is_new=key == new_key))
        except Refused as error:
            whose = "the new key" if key == new_key else "--api-key"
            failures.append(
                SetupError(
                    f"The gateway at {url} refused {whose}: {error} "
                    "If it reads another key file, pass one of its keys as --api-key."
                )
            )
            continue
        except CorralError as error:
            failures.append(error)
            break
        if answers[-1].issuperset(names):
            return []
    if not answers:
        return [f"The names of --model could not be checked. {failures[0]}"]
    served = set().union(*answers)
    return [
        f"The gateway at {url} serves no model named {quote(name)}. The key may use it once it is "
        "served. `corral status` shows the names."
        for name in dict.fromkeys(names)
        if name not in served
    ]


async def _listed_models(url: str, key: str, *, is_new: bool) -> set[str]:
    """Return the names that /status shows to a key. Give the gateway time to read a new one."""
    reloaded = time.monotonic() + (_RELOAD_SECONDS if is_new else 0)
    try:
        async with asyncio.timeout(_ANSWER_SECONDS), client_for(url, key) as client:
            while True:
                is_last_try = time.monotonic() >= reloaded
                try:
                    return {model["id"] for model in (await client.call("/status"))["models"]}
                except Refused as error:
                    if is_last_try or error.http_status != HTTPStatus.UNAUTHORIZED:
                        raise
                await asyncio.sleep(_RETRY_SECONDS)
    except TimeoutError:
        raise Unreachable(f"{url} did not answer within {_ANSWER_SECONDS} seconds.") from None
    except (LookupError, TypeError) as error:
        raise UnexpectedReply(url) from error
