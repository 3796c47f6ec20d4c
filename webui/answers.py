"""Streams answers to a page, and stops them."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from corral.client.gateway import GatewayClient
from corral.errors import CorralError
from corral.webui.errors import require_model

_FRAME_SECONDS = 0.05
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_OUTPUTS = {
    "Choice": "One option on each line",
    "Regex": "A regular expression",
    "JSON Schema": "A JSON Schema",
}


def settings_controls() -> list[Any]:
    """Create the settings' controls. Their values, in order, end the arguments of `request_for`."""
    system = gr.Textbox(label="System prompt", lines=2)
    with gr.Row():
        temperature = gr.Slider(0, 2, value=0.7, step=0.05, label="Temperature", min_width=200)
        top_p = gr.Slider(0, 1, value=1, step=0.01, label="Top p", min_width=200)
        max_tokens = gr.Number(1024, precision=0, minimum=1, label="Max tokens", min_width=120)
    output = gr.Radio(["Free text", *_OUTPUTS], value="Free text", label="Output")
    constraint = gr.Textbox(label="Constraint", lines=3, visible=False)
    output.change(
        lambda kind: gr.update(visible=kind in _OUTPUTS, placeholder=_OUTPUTS.get(kind)),
        output,
        constraint,
        show_progress="hidden",
    )
    return [system, temperature, top_p, max_tokens, output, constraint]


def options_in(text: str) -> list[str]:
    """Return the lines that are not blank, stripped."""
    return [line.strip() for line in text.splitlines() if line.strip()]


def with_system(system: str | None, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the messages after the system prompt, without the keys that only the page needs."""
    turns = [{"role": message["role"], "content": message["content"]} for message in messages]
    return [{"role": "system", "content": system}, *turns] if system else turns


def request_for(
    model: str | None,
    messages: list[dict[str, Any]],
    system: str | None,
    temperature: float,
    top_p: float,
    max_tokens: int | None,
    output: str,
    constraint: str | None,
) -> dict[str, Any]:
    """Return the body of a chat request for the values of the page's controls."""
    body = {"model": require_model(model), "messages": with_system(system, messages)}
    body |= {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens}  # type: ignore[dict-item]
    if output not in _OUTPUTS:
        return body
    if not (constraint and constraint.strip()):
        raise CorralError(f"The output is set to {output}, but the constraint is empty.")
    demand = {
        "Choice": {"choice": options_in(constraint)},
        "Regex": {"regex": constraint},
        "JSON Schema": {"json": constraint},
    }
    return {**body, "structured_outputs": demand[output]}


@dataclass
class Answer:
    """One request to the gateway, and the message that has arrived for it so far."""

    request: dict[str, Any]
    message: dict[str, Any] = field(default_factory=lambda: {"role": "assistant", "content": ""})
    error: CorralError | None = None
    is_complete: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.message["content"] or self.message.get("reasoning_content"))

    async def receive(self, gateway: GatewayClient, key: str) -> None:
        """Stream the reply into `message`. A failure is kept in `error`, not raised."""
        message, start, first, ending = self.message, time.perf_counter(), 0.0, ""
        message["verbatim"] = "structured_outputs" in self.request
        try:
            stream = gateway.stream("/v1/chat/completions", self.request | _STREAMED, api_key=key)
            async with contextlib.aclosing(stream) as events:
                async for event in events:
                    first = first or time.perf_counter()
                    for choice in event["choices"]:
                        ending = " · cut at the token limit" * (choice["finish_reason"] == "length")
                        for name in ("content", "reasoning_content"):
                            if piece := choice["delta"].get(name):
                                message[name] = message.get(name, "") + piece
                    if usage := event.get("usage"):
                        tokens = usage["completion_tokens"]
                        speed = tokens / (time.perf_counter() - start)
                        message["figures"] = (
                            f"{tokens} tokens · {speed:.0f} tokens/s · "
                            f"first token in {first - start:.2f} s{ending}"
                        )
            self.is_complete = True
        except CorralError as error:
            self.error = error
        finally:
            wait = f" · first token in {first - start:.2f} s" if first else ""
            message.setdefault("figures", ("failed" if self.error else "stopped") + wait)


class Streams:
    """The answers that are running, by the page and the tab that show them."""

    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway
        self._running: dict[tuple[str | None, str], list[asyncio.Task[None]]] = {}

    async def frames(
        self, page: gr.Request, tab: str, key: str, answers: list[Answer]
    ) -> AsyncIterator[None]:
        """Receive the answers, and yield whenever there is something new to draw."""
        tasks = [asyncio.create_task(answer.receive(self._gateway, key)) for answer in answers]
        self._running[page.session_hash, tab], drawn = tasks, ""
        try:
            while not all(task.done() for task in tasks):
                if drawn != (drawn := json.dumps([answer.message for answer in answers])):
                    yield
                await asyncio.wait(tasks, timeout=_FRAME_SECONDS)
        finally:
            self.stop(page, tab)
            self._running.pop((page.session_hash, tab), None)

    def is_running(self, page: gr.Request, tab: str) -> bool:
        return (page.session_hash, tab) in self._running

    def stop(self, page: gr.Request, tab: str | None = None) -> None:
        """Cancel a page's answers, in one tab or in all."""
        for (owner, place), tasks in self._running.items():
            if owner == page.session_hash and tab in (None, place):
                for task in tasks:
                    task.cancel()
