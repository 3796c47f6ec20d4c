"""Puts the tabs together, as an ASGI app."""

import contextlib
from collections.abc import AsyncIterator
from importlib.resources import files

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.client.gateway import GatewayClient
from corral.webui import markup
from corral.webui.answers import Streams
from corral.webui.chat import ChatTab
from corral.webui.choose import choose_tab
from corral.webui.compare import compare_tab
from corral.webui.fleet import fleet_tab
from corral.webui.page import Page, model_picker
from corral.webui.tokens import tokens_tab

# This content security policy makes the browser refuse to load anything from another host.
_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
_HOUR = 3600


@contextlib.asynccontextmanager
async def ui_app(gateway: GatewayClient, path: str) -> AsyncIterator[ASGIApp]:
    """Yield the UI as an ASGI app that serves under `path`."""
    assets = files("corral.webui")
    app = gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        _blocks(gateway),
        path,
        theme=gr.themes.Default(
            primary_hue="teal",
            font=["system-ui", "sans-serif"],
            font_mono=["ui-monospace", "monospace"],
        ),
        css=(assets / "page.css").read_text("utf-8"),
        head=f"<script>{(assets / 'page.js').read_text('utf-8')}</script>",
        footer_links=[],
        run_history=False,
        max_file_size="32mb",
        enable_monitoring=False,
        show_error=False,
    )

    async def with_policy(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"content-security-policy", _POLICY)]
            await send(message)

        await app(scope, receive, send_with_policy)

    async with gateway, app.router.lifespan_context(app):
        yield with_policy


def _blocks(gateway: GatewayClient) -> gr.Blocks:
    blocks = gr.Blocks(title="Corral", analytics_enabled=False, delete_cache=(_HOUR, _HOUR))
    with blocks:
        with gr.Row(elem_id="top"):
            gr.HTML("<h1>Corral</h1>", min_width=110, scale=0)
            model = model_picker("Model", container=False)
            key = gr.Textbox(
                label="API key",
                placeholder="API key",
                type="password",
                container=False,
                visible=False,
            )
        # Outside the tabs: inside one, it would tick only once that tab had been opened.
        banner, timer = markup.panel(), gr.Timer(2)
        page = Page(blocks, gateway, Streams(gateway), key, model)
        with gr.Tab("Chat"):
            ChatTab(page)
        with gr.Tab("Compare"):
            compare_tab(page)
        with gr.Tab("Tokens"):
            tokens_tab(page)
        with gr.Tab("Choose"):
            choose_tab(page)
        with gr.Tab("Fleet"):
            fleet_tab(page, banner, timer)

        async def leave(visitor: gr.Request) -> None:
            page.streams.stop(visitor)

        blocks.unload(leave)
    # Gradio's defaults would make visitors wait for each other, though every handler is async.
    blocks.max_threads = 1024
    blocks.queue(default_concurrency_limit=None, api_open=False)
    return blocks
