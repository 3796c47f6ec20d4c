"""The Chat tab. Conversations live in the browser; see `page.js`."""

import json
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

import gradio as gr

from corral.errors import CorralError
from corral.webui import markup
from corral.webui.answers import Answer, request_for, settings_controls, with_system
from corral.webui.errors import require_model
from corral.webui.page import NO_PROGRESS, Page

_ON_EDIT_CLICK = """
element.addEventListener("click", (event) => {
  const turn = event.target.dataset.edit;
  if (turn) trigger("click", { turn: Number(turn) });
});
"""


class ChatTab:
    """Builds the Chat tab's components, and handles their events."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._chat = gr.Textbox(visible=False)
        """The open conversation, as the JSON that the browser stores."""
        self._editing, draft = gr.State(None), gr.State("")
        with gr.Row(elem_classes="toolbar"):
            self._saved = gr.Dropdown(
                [],
                label="Conversation",
                container=False,
                allow_custom_value=True,
                scale=4,
                min_width=120,
            )
            new, export = (
                gr.Button(label, min_width=84, size="md", scale=0)
                for label in ("New chat", "Export")
            )
        self._log = markup.panel(value=_transcript([]), elem_id="log", js_on_load=_ON_EDIT_CLICK)
        self._notice = markup.panel()
        with gr.Row(visible=False, elem_classes="toolbar") as editing_bar:
            markup.panel(value=markup.remark("Sending replaces that message and all after it."))
            cancel = gr.Button("Cancel editing", size="sm", scale=0)
        self._box = gr.Textbox(
            label="Message",
            show_label=False,
            placeholder="Write a message",
            max_lines=10,
            autofocus=True,
            elem_id="message",
        )
        self._meter = markup.panel()
        with gr.Row(elem_classes="toolbar"):
            send = gr.Button("Send", variant="primary", min_width=70, size="md")
            self._stop = gr.Button(
                "Stop", variant="stop", interactive=False, min_width=70, size="md"
            )
            retry, clear = (
                gr.Button(label, min_width=70, size="md") for label in ("Retry", "Clear")
            )
        with gr.Accordion("Settings", open=False):
            settings = settings_controls()
        self._idle_only = [send, retry, clear, new, self._saved]

        shown = [self._chat, self._log, self._notice, self._editing]
        asking = [page.key, page.model, self._chat, self._box, self._editing, *settings]
        answering = [*shown, self._box, self._stop, *self._idle_only]
        measuring = [page.key, page.model, self._chat, self._box, self._editing, settings[0]]
        last_change = gr.State("")
        for change in (
            gr.on(
                [self._box.submit, send.click],
                self._asker(retry=False),
                asking,
                answering,
                **NO_PROGRESS,
            ),
            retry.click(self._asker(retry=True), asking, answering, **NO_PROGRESS),
            new.click(lambda: self._open(""), None, shown, **NO_PROGRESS),
            clear.click(
                self._open, self._chat, shown, js="(chat) => corral.forget(chat)", **NO_PROGRESS
            ),
            self._saved.input(
                self._open, self._saved, shown, js="(id) => corral.load(id)", **NO_PROGRESS
            ),
            page.blocks.load(
                self._open, self._chat, shown, js="() => corral.load()", **NO_PROGRESS
            ),
        ):
            change.then(
                _choices, self._chat, self._saved, js="(chat) => corral.save(chat)", **NO_PROGRESS
            ).then(lambda: secrets.token_hex(4), None, last_change, **NO_PROGRESS)
        # One event alone writes the meter. With several, an older count could arrive last.
        changes = [self._box.change, page.model.change, settings[0].change, last_change.change]
        gr.on(
            changes,
            self._measure,
            measuring,
            self._meter,
            trigger_mode="always_last",
            **NO_PROGRESS,
        )
        self._stop.click(self._halt, **NO_PROGRESS)
        editor = [self._box, self._editing, draft]
        self._log.click(_edit, [self._chat, *editor], editor, **NO_PROGRESS)
        cancel.click(lambda kept: (kept, None), draft, editor[:2], **NO_PROGRESS)
        self._editing.change(
            lambda turn: gr.update(visible=turn is not None),
            self._editing,
            editing_bar,
            **NO_PROGRESS,
        )
        export.click(
            None, [self._chat, settings[0]], js="(chat, system) => corral.download(chat, system)"
        )

    def _open(self, stored: str) -> tuple[str, str, str, None]:
        chat = _parse(stored)
        return json.dumps(chat), _transcript(chat["messages"]), "", None

    def _asker(self, *, retry: bool) -> Callable[..., AsyncIterator[dict[Any, Any]]]:
        async def ask(
            visitor: gr.Request,
            key: str,
            model: str,
            stored: str,
            typed: str | None,
            editing: int | None,
            *settings: Any,
        ) -> AsyncIterator[dict[Any, Any]]:
            chat, typed = _parse(stored), None if retry else typed
            if self._page.streams.is_running(visitor, "chat"):
                yield {self._notice: markup.notice("An answer is still coming. Wait, or stop it.")}
            elif not (chat["messages"] if retry else (typed or "").strip()):
                yield {self._notice: markup.notice("Write a message first.")}
            else:
                question = [] if retry else [{"role": "user", "content": typed}]
                messages = chat["messages"][: -1 if retry else editing] + question
                async for update in self._answer(
                    visitor, key, model, chat, messages, settings, typed
                ):
                    yield update

        return ask

    async def _answer(
        self,
        visitor: gr.Request,
        key: str,
        model: str,
        chat: dict[str, Any],
        messages: list[dict[str, Any]],
        settings: tuple[Any, ...],
        typed: str | None,
    ) -> AsyncIterator[dict[Any, Any]]:
        """Yield the page's updates as an answer streams in.

        If no answer comes, the conversation and what was typed stay as they were.
        """
        try:
            answer = Answer(request_for(model, messages, *settings))
        except CorralError as error:
            yield {self._notice: markup.failure(error)}
            return
        yield {self._notice: "", **self._controls(busy=True), **({self._box: ""} if typed else {})}
        async for _ in self._page.streams.frames(visitor, "chat", key, [answer]):
            turns = [*messages, answer.message]
            # What the page stores if it is closed now.
            unfinished = chat | {
                "messages": [*messages, answer.message | {"figures": "interrupted"}]
            }
            marker = f'<span data-unfinished="{markup.text(json.dumps(unfinished))}"></span>'
            yield {self._log: _transcript(turns, editable=False) + marker}
        update = {
            self._notice: markup.failure(answer.error) if answer.error else "",
            **self._controls(busy=False),
        }
        if answer.is_empty and not answer.is_complete:
            update |= {self._box: typed} if typed else {}
        else:
            chat["messages"] = [*messages, answer.message]
            update |= {self._chat: json.dumps(chat), self._editing: None}
        yield update | {self._log: _transcript(chat["messages"])}

    def _controls(self, *, busy: bool) -> dict[Any, Any]:
        idle = {control: gr.update(interactive=not busy) for control in self._idle_only}
        return {**idle, self._stop: gr.update(interactive=busy)}

    async def _halt(self, visitor: gr.Request) -> None:
        self._page.streams.stop(visitor, "chat")

    async def _measure(
        self, key: str, model: str, stored: str, typed: str, editing: int | None, system: str
    ) -> str:
        messages = [*_parse(stored)["messages"][:editing], {"role": "user", "content": typed or ""}]
        try:
            body = {"model": require_model(model), "inputs": [with_system(system, messages)]}
            reply = await self._page.gateway.call("/tokenlen", body, api_key=key)
        except CorralError:
            return ""  # The error is shown when the message is sent.
        used, context = reply["results"][0]["count"], reply["context_length"]
        full = " · the context is full" * (used >= context)
        return (
            f'<p class="remark meter">{markup.bar(used / context)}{used:,} of {context:,} '
            f"tokens{full}</p>"
        )


def _parse(stored: str | None) -> dict[str, Any]:
    chat: dict[str, Any] = (
        json.loads(stored) if stored else {"version": 1, "id": secrets.token_hex(8), "messages": []}
    )
    return chat


def _edit(
    stored: str, typed: str, editing: int | None, draft: str, click: gr.EventData
) -> tuple[str, int, str]:
    return (
        _parse(stored)["messages"][click.turn]["content"],
        click.turn,
        typed if editing is None else draft,
    )


def _choices(listed: str) -> Any:
    current, saved = json.loads(listed)
    unsaved = [] if any(chat_id == current for _, chat_id in saved) else [("New chat", current)]
    return gr.update(choices=[*unsaved, *map(tuple, saved)], value=current)


def _transcript(messages: list[dict[str, Any]], *, editable: bool = True) -> str:
    turns = []
    for index, message in enumerate(messages):
        if message["role"] == "user":
            edit = f'<button data-edit="{index}">Edit</button>' * editable
            turns.append(
                f'<div class="turn user"><p>{markup.text(message["content"])}</p>{edit}</div>'
            )
        else:
            turns.append(markup.answer(message))
    empty = markup.remark("Conversations are kept in this browser only.")
    return f'<div role="log">{"".join(turns) or empty}</div>'
