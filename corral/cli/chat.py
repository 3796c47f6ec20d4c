"""`corral chat`: talk to a model in the terminal."""

import asyncio
import base64
import mimetypes
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corral.cli.flags import DEFAULT_URL, ApiKey, GatewayUrl
from corral.cli.printing import note, show, show_data
from corral.errors import CorralError, SetupError

if TYPE_CHECKING:
    from corral.client.gateway import GatewayClient


def chat(
    url: GatewayUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that is served.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Print the answer to this, and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(help="An image's file or URL, to go with the first question. May repeat."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: the model's.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    no_stream: Annotated[
        bool, typer.Option("--no-stream", help="Print each answer when it is whole.")
    ] = False,
) -> None:
    """Chat with a served model."""
    from corral.cli.calls import client_for, default_model

    images = list(map(_image_part, image or ()))
    client = client_for(url, api_key)
    request = {
        "model": model or default_model(client),
        "temperature": temperature,
        "max_tokens": max_tokens,
    }
    session = _Chat(client, request, system, images, stream=not no_stream)
    if prompt is not None:
        session.ask(prompt)
    elif sys.stdin.isatty():
        show(f"{request['model']}. Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves.")
        _converse(session)
    else:
        for line in filter(str.strip, sys.stdin):
            session.ask(line.rstrip("\r\n"))


def _image_part(source: str) -> dict[str, Any]:
    if not source.lower().startswith(("http://", "https://", "data:")):
        try:
            data = Path(source).expanduser().read_bytes()
        except OSError as error:
            raise SetupError(f"Cannot read the image {source}: {error.strerror}.") from error
        media_type = mimetypes.guess_type(source)[0] or "application/octet-stream"
        source = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": source}}


def _converse(session: "_Chat") -> None:
    from prompt_toolkit import PromptSession

    terminal = PromptSession[str]("> ")
    while True:
        try:
            line = terminal.prompt()
            if line.strip() in ("/exit", "/quit"):
                return
            if line.strip() == "/clear":
                session.turns.clear()
            elif line.strip():
                session.ask(line)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        except CorralError as error:
            note(f"Error: {error}")


@dataclass
class _Chat:
    """One conversation in the terminal."""

    client: "GatewayClient"
    request: dict[str, Any]
    system: str | None
    images: list[dict[str, Any]]
    stream: bool
    turns: list[dict[str, Any]] = field(default_factory=list)

    def ask(self, question: str) -> None:
        """Print the answer. As much of it as was printed becomes part of the conversation."""
        asyncio.run(self._ask(question))

    async def _ask(self, question: str) -> None:
        content: str | list[dict[str, Any]] = question
        if self.images and not self.turns:
            content = [*self.images, {"type": "text", "text": question}]
        asked = {"role": "user", "content": content}
        opening = [{"role": "system", "content": self.system}] if self.system else []
        answer, finish = "", None
        try:
            body = {**self.request, "messages": [*opening, *self.turns, asked]}
            async with self.client, aclosing(self._pieces(body)) as pieces:
                async for text, finish in pieces:  # noqa: B007 (the last one is used below)
                    answer += text
                    show_data(text)
        finally:
            if answer or finish:
                show_data("\n")
                self.turns += [asked, {"role": "assistant", "content": answer}]
        if finish == "length":
            note("(The answer was cut at the token limit.)")

    async def _pieces(self, body: dict[str, Any]) -> AsyncGenerator[tuple[str, str | None]]:
        """Yield the answer's text as it comes, each piece with the finish reason so far."""
        path = "/v1/chat/completions"
        if not self.stream:
            (choice,) = (await self.client.call(path, body))["choices"]
            yield choice["message"].get("content") or "", choice["finish_reason"]
            return
        async with aclosing(self.client.stream(path, body | {"stream": True})) as chunks:
            async for chunk in chunks:
                (choice,) = chunk["choices"]
                yield choice["delta"].get("content") or "", choice["finish_reason"]
