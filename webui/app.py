"""Puts the tabs together, as an ASGI app."""

import contextlib
from collections.abc import AsyncIterator
from importlib.resources import files

import gradio as gr
from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import RedirectResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.client.gateway import GatewayClient
from corral.runtime.threads import ThreadPools
from corral.settings import AccessSettings
from corral.webui.access import behind_door
from corral.webui.choose import choose_tab
from corral.webui.credentials import may_be_signed_in
from corral.webui.katex import katex_tags
from corral.webui.page import Page, component
from corral.webui.parsers import Parsers
from corral.webui.routes import script_routes
from corral.webui.sign_in import relay_routes
from corral.webui.tokens import tokens_tab

# This content security policy makes the browser refuse to load anything from another host.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
_HOUR = 3600


@contextlib.asynccontextmanager
async def ui_app(
    gateway: GatewayClient, path: str, access: AccessSettings, *, is_loopback: bool
) -> AsyncIterator[ASGIApp]:
    """Yield the UI as an ASGI app that serves under `path`. The caller opens the client."""
    static, own = files("corral.webui") / "static", f"{path.rstrip('/')}/corral"
    threads, parsers = ThreadPools(), Parsers()
    app = FastAPI(openapi_url=None)
    app.mount(f"{own}/static", StaticFiles(directory=str(static)))
    app.mount(own, script_routes(threads))
    if path == "/":
        app.include_router(relay_routes(gateway))
    else:
        # Relative, so that it also holds behind a proxy that adds a prefix.
        app.add_route("/", lambda _: RedirectResponse(f"{path.strip('/')}/"))
    gr.mount_gradio_app(
        app,
        _blocks(),
        path,
        theme=_theme(),
        css="".join(
            (static / f"{sheet}.css").read_text("utf-8") for sheet in ("page", "chat", "answer")
        ),
        head=katex_tags(),
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        show_error=False,
    )

    async def with_headers(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.append("content-security-policy", _POLICY)
                if may_be_signed_in(Headers(scope=scope)):
                    # Another site could frame the page, and steer the person's clicks.
                    headers.append("content-security-policy", "frame-ancestors 'self'")
                if scope["path"].startswith(f"{own}/"):
                    headers["cache-control"] = "no-cache"  # Or an upgrade would mix old scripts in.
            await send(message)

        await app(scope, receive, send_with_headers)

    async with app.router.lifespan_context(app), contextlib.aclosing(parsers):
        with contextlib.closing(threads):
            yield behind_door(with_headers, path, gateway, parsers, access, is_loopback=is_loopback)


def _theme() -> gr.Theme:
    return gr.themes.Default(
        primary_hue="teal",
        font=["system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    ).set(
        # As dark as the chat's buttons: white text is hard to read on the default shade.
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_dark="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        button_primary_background_fill_hover_dark="*primary_800",
    )


def _blocks() -> gr.Blocks:
    # With a gr.State or an unload event, each page would hold a connection that delays a stop.
    blocks = gr.Blocks(
        title="Corral", analytics_enabled=False, delete_cache=(_HOUR, _HOUR), fill_width=True
    )
    with blocks:
        page = Page(blocks, key=component("header"))
        # Tabs are built at once: one that is built as it opens can drop what is typed first.
        with gr.Tabs(elem_id="tabs"):
            for name in ("Chat", "Compare", "Arena"):
                with gr.Tab(name, render_children=True):
                    component(name.lower())
            for name, build in (("Tokens", tokens_tab), ("Choose", choose_tab)):
                with gr.Tab(name, render_children=True, elem_classes="form-tab"):
                    build(page)
            with gr.Tab("Fleet", render_children=True, elem_classes="report-tab"):
                component("fleet")
    return blocks
