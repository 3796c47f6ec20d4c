"""Runs a controller, a gateway, the UI and the workers' supervisor in one process."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from corral.client.gateway import GatewayClient
from corral.controller.app import running_controller
from corral.deploy.declarations import Declarer
from corral.deploy.local.machine import Machine
from corral.deploy.local.options import ServeOptions
from corral.deploy.local.supervisor import Supervisor
from corral.deploy.sections import UiSection
from corral.errors import SetupError
from corral.gateway.accounts.keyring import may_listen_anywhere
from corral.gateway.app import running_gateway
from corral.gateway.fleet.fleet import Fleet
from corral.protocol.cluster_token import own_token
from corral.protocol.controller_client import ControllerClient
from corral.runtime.server import Stop, listen, listen_for_cluster
from corral.settings import ControllerSettings, ServerSettings
from corral.webui import hosting

log = logging.getLogger(__name__)

Manage = Callable[[Supervisor], Coroutine[Any, Any, None]]
"""Gives the supervisor its models."""


class _Stopped(Exception):
    """Ends the task group, and with it the workers."""


class LocalFleet:
    """Every role on this machine. Making one opens its ports, so that a clash shows at once."""

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._fleet: Fleet | None = None
        is_guarded = may_listen_anywhere(options.gateway)
        self._public = listen(options.port, options.server, is_guarded=is_guarded)
        self._private = listen_for_cluster(
            options.controller_port, ServerSettings(host=options.controller_host), "--controller-"
        )
        self._has_ui = options.ui is not False and hosting.is_installed()
        if options.ui is not False and not self._has_ui:
            missing = SetupError.missing_extra("The browser UI", "ui")
            if options.ui:
                raise missing
            log.info("%s", missing)
        self._ui_listener = (
            listen(
                options.ui.port, ServerSettings(host=options.ui.host), "ui.", is_guarded=is_guarded
            )
            if isinstance(options.ui, UiSection)
            else None
        )

    async def run(self, manage: Manage, generation: int, stop: Stop) -> None:
        """Serve until `stop` is set."""
        port = self._private.socket.getsockname()[1]
        with own_token(port, is_port_fixed=bool(self._options.controller_port)):
            await self._run_roles(manage, generation, stop)

    async def _run_roles(self, manage: Manage, generation: int, stop: Stop) -> None:
        """The workers start first, because they take the longest."""
        controller = self._private.local_url
        flags = [f"--controller={controller}", f"--log-format={self._options.server.log_format}"]
        declarer = Declarer(ControllerClient(controller))
        async with running_controller(self._private, ControllerSettings()):
            try:
                async with asyncio.TaskGroup() as group:
                    machine = Machine(
                        group, lambda: self._fleet.links.values() if self._fleet else ()
                    )
                    supervisor = Supervisor(machine, declarer, flags, generation)
                    group.create_task(declarer.run())
                    group.create_task(supervisor.run())
                    group.create_task(supervisor.standby.run())
                    group.create_task(manage(supervisor))
                    async with contextlib.AsyncExitStack() as stack:
                        await self._start_gateway(stack, controller, stop)
                        await stop.wait()
                        waits = "" if stop.immediate else " once running answers have ended"
                        print(f"Stopping{waits}", flush=True)
                    raise _Stopped
            except* _Stopped:
                pass

    async def _start_gateway(
        self, stack: contextlib.AsyncExitStack, controller: str, stop: Stop
    ) -> None:
        wrap = None
        # TLS is not verified: the UI calls its own process, under a name the certificate may lack.
        client = GatewayClient(self._public.local_url, verify_tls=False)
        access = self._options.gateway.access
        if self._ui_listener:
            await stack.enter_async_context(hosting.running_ui(self._ui_listener, client, access))
        elif self._has_ui:
            wrap = await stack.enter_async_context(
                hosting.gateway_wrapper(self._public, client, access)
            )
        self._fleet = await stack.enter_async_context(
            running_gateway(self._public, [controller], self._options.gateway, stop, wrap)
        )

    async def directions(self, names: list[str]) -> str:
        """Return how to reach the gateway, once it knows these models."""
        while not (self._fleet and self._fleet.has_settled(names)):
            await asyncio.sleep(0.02)
        url, private = self._public.url, self._private
        lines = [
            f"Corral is ready at {url}/v1 with {', '.join(names)}",
            f"Chat with it: corral chat --url {url}",
        ]
        if self._has_ui:
            page = f"{self._ui_listener.url}/" if self._ui_listener else f"{url}/ui/"
            lines.append(f"Or in a browser: {page}")
        host = "" if private.url == private.local_url else " --host ADDRESS"
        lines.append(f"Add a worker: corral worker MODEL --controller {private.url}{host}")
        return "\n".join(lines)
