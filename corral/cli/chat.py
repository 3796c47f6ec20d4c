"""`corral chat`: talk to a model in the terminal."""

import sys
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corral.cli.flags import DEFAULT_URL, ApiKey, GatewayUrl
from corral.errors import CorralError

if TYPE_CHECKING:
    from corral.client.gateway import GatewayClient


def chat(
    url: GatewayUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that is served.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Print the answer to this, and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: the model's.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    no_stream: Annotated[
        bool, typer.Option("--no-stream", help="Print each answer when it is whole.")
    ] = False,
) -> None:
    """Chat with a served model."""
    from corral.client.gateway import GatewayClient

    client = GatewayClient(url, api_key)
    request = {
        "model": model or client.default_model(),
        "temperature": temperature,
        "max_tokens": max_tokens,
    }
    talk = _Talk(client, request, system, stream=not no_stream)
    if prompt is not None:
        talk.ask(prompt)
    elif sys.stdin.isatty():
        print(f"{request['model']}. Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves.")
        _converse(talk)
    else:
        for line in filter(str.strip, sys.stdin):
            talk.ask(line.rstrip("\r\n"))


def _converse(talk: "_Talk") -> None:
    from prompt_toolkit import PromptSession

    session = PromptSession[str]("> ")
    while True:
        try:
            line = session.prompt()
            if line.strip() in ("/exit", "/quit"):
                return
            if line.strip() == "/clear":
                talk.clear()
            elif line.strip():
                talk.ask(line)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        except CorralError as error:
            print(f"Error: {error}", file=sys.stderr)


class _Talk:
    def __init__(
        self, client: "GatewayClient", request: dict[str, Any], system: str | None, stream: bool
    ) -> None:
        self._client = client
        self._request = request
        self._stream = stream
        self._opening = [{"role": "system", "content": system}] if system else []
        self.clear()

    def clear(self) -> None:
        self._messages = self._opening

    def ask(self, question: str) -> None:
        """Print the answer. As much of it as was printed becomes part of the conversation."""
        messages = [*self._messages, {"role": "user", "content": question}]
        answer, finish = "", None
        try:
            with closing(self._pieces({**self._request, "messages": messages})) as pieces:
                for text, finish in pieces:  # noqa: B007 (the last one is used below)
                    answer += text
                    print(text, end="", flush=True)
        finally:
            if answer or finish:
                print()
                self._messages = [*messages, {"role": "assistant", "content": answer}]
        if finish == "length":
            print("(The answer was cut at the token limit.)", file=sys.stderr)

    def _pieces(self, body: dict[str, Any]) -> Generator[tuple[str, str | None]]:
        path = "/v1/chat/completions"
        for reply in (
            self._client.events(path, body) if self._stream else [self._client.call(path, body)]
        ):
            choice = reply["choices"][0]
            yield (
                choice["delta" if self._stream else "message"].get("content") or "",
                choice["finish_reason"],
            )
