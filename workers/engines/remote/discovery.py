"""Finds out which server is at a URL, and whether it can serve the model."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlencode

from corral.errors import SetupError, quote
from corral.model.tokenizer import Tokenizer
from corral.protocol.profile import Kind
from corral.workers.engines.remote.client import Client, ServerError
from corral.workers.engines.remote.llama_server import LlamaServer
from corral.workers.engines.remote.options import RemoteArguments
from corral.workers.engines.remote.server import RemoteServer
from corral.workers.engines.remote.vllm_server import VllmServer

Listing = dict[str, Any]
"""One model in the reply of `/v1/models`."""
Detokenize = Callable[[list[int]], Awaitable[str]]

_IDS_AT_ONCE = 8192


async def connect(
    client: Client, tokenizer: Tokenizer, *, kind: Kind, vocab_size: int, arguments: RemoteArguments
) -> RemoteServer:
    """Return the server, checked and tried.

    Raise `ServerError` if it may yet come up, and `SetupError` if it will not do as it is.
    """
    try:
        server = await _identify(client, tokenizer, vocab_size, arguments)
        if difference := await _find_difference(tokenizer, vocab_size, server.detokenize):
            raise SetupError(
                f"The server at {client.url} has another tokenizer than the model: {difference}. "
                "Name the model that the server runs."
            )
        await (server.embed(tokenizer.encode("a")) if kind == "embedding" else server.probe())
    except ServerError as error:
        if error.status in (401, 403):
            raise client.key_error() from None
        if error.status in (None, 429, 500, 502, 503, 504):
            raise
        raise _unusable(client, str(error)) from None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise _unusable(client, "its replies are not of their form") from None
    return server


async def _identify(
    client: Client, tokenizer: Tokenizer, vocab_size: int, arguments: RemoteArguments
) -> RemoteServer:
    client.reuses_connections = False
    listings: list[Listing] = (await client.get("/v1/models"))["data"]
    chosen = _choose_model(listings, arguments.model, client.url)
    await client.get_text("/health")
    name, owner = chosen["id"], chosen.get("owned_by")
    server: RemoteServer
    if owner == "vllm":
        # An adapter has the context of its base.
        base = next((each for each in listings if each["id"] == chosen.get("parent")), chosen)
        server = VllmServer(client, name, int(base["max_model_len"]), vocab_size)
    elif owner == "llamacpp":
        props = await client.get(f"/props?{urlencode({'model': name})}")
        size = (chosen.get("meta") or {}).get("n_vocab", vocab_size)
        server = LlamaServer(
            client, name, props, size, tokenizer, shares_context=arguments.shared_context
        )
    else:
        raise _unusable(client, f"it says that its model is owned by {owner}")
    server.source = chosen.get("root") or chosen["id"]
    server.quantization = _quantization(chosen)
    return server


def _quantization(listing: Listing) -> str:
    """Describe weights that take less room than 16 bits each. Only llama.cpp lists their size."""
    meta = listing.get("meta") or {}
    if not (meta.get("size") and meta.get("n_params")):
        return ""
    bits = 8 * meta["size"] / meta["n_params"]
    return f"{bits:.1f} bits a weight" if bits < 16 else ""


def _choose_model(listings: list[Listing], wanted: str | None, url: str) -> Listing:
    """Return the model of this name or, without one, the only model that is no adapter."""
    names = ", ".join(each["id"] for each in listings) or "none"
    if wanted is not None:
        if chosen := next((each for each in listings if each["id"] == wanted), None):
            return chosen
        raise SetupError(f"The server at {url} has no model {wanted}. It has: {names}.")
    bases = [each for each in listings if not each.get("parent")]
    # vLLM lists a model once for each of its names.
    if len({each.get("root") or each["id"] for each in bases}) != 1:
        raise SetupError(
            f"Choose a model of the server at {url} with --engine-arg model=NAME. It has: {names}."
        )
    return bases[0]


def _unusable(client: Client, reason: str) -> SetupError:
    return SetupError(
        f"{client.url} is not the root of a vLLM or llama.cpp server that can run this model: "
        f"{reason}"
    )


async def _find_difference(tokenizer: Tokenizer, size: int, detokenize: Detokenize) -> str | None:
    """Describe the first of `size` tokens that the server spells otherwise, if there is one.

    How the server would split a text does not matter, because it is never sent one.
    """
    # A part of a character has no text to compare.
    ids = [token for token, text in enumerate(tokenizer.token_bytes[:size]) if _is_text(text)]
    # Decoders treat the first token of a text specially, so a plain one goes before the others.
    lead = tokenizer.encode("a")[-1:]

    def ours(part: list[int]) -> str:
        return b"".join(map(tokenizer.bytes_of, part)).decode()

    async def agrees(part: list[int]) -> bool:
        return _without_spaces(await detokenize(part)) == _without_spaces(ours(part))

    async def describe(token: int) -> str:
        theirs = await detokenize([token])
        spelling = quote(theirs) if theirs else "missing"
        return f"token {token} is {quote(ours([token]))} in the model, and {spelling} in the server"

    if not await agrees(lead):
        return await describe(lead[0])
    for start in range(0, len(ids), _IDS_AT_ONCE):
        part = ids[start : start + _IDS_AT_ONCE]
        if not await agrees(lead + part):
            while half := len(part) // 2:
                part = part[half:] if await agrees(lead + part[:half]) else part[:half]
            return await describe(part[0])
    return None


def _is_text(spelling: bytes) -> bool:
    return bool(spelling) and spelling.decode(errors="ignore").encode() == spelling


def _without_spaces(text: str) -> str:
    """Decoders differ in how they tidy spaces."""
    return "".join(text.replace("▁", " ").split())
