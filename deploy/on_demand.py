"""Declares models from the controller's replica, and joins waiting requests to Serve's scaling.

The replica, the policy in Serve's controller and the workers' replicas talk through Ray's key-value
store: `demand/APP` says whether requests wait for a model, and `error/APP` why it did not load.
"""

import asyncio
import contextlib
import logging
import time
from typing import Any

from corral.deploy import kv_store
from corral.deploy.declarations import Declaration, Declarer
from corral.errors import SetupError
from corral.policy import Policy
from corral.protocol.controller_client import ControllerClient

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_RETRY_SECONDS = 30


def is_awaited(app: str) -> bool:
    return kv_store.read(f"demand/{app}") == "awaited"


def has_failed(app: str) -> bool:
    return kv_store.read(f"demand/{app}") == "failed"


def report_failure(app: str, error: str) -> None:
    kv_store.put(f"error/{app}", f"{time.time()} {error}")


class ClusterModels:
    """Keeps a controller's declarations in step with the Serve config."""

    def __init__(self, controller: ControllerClient, env: dict[str, str]) -> None:
        self.errors: list[str] = []
        """Why models of the latest config could not be read."""
        self._declarer = Declarer(controller)
        self._env = env
        self._config: dict[str, Any] = {"names": [], "declared": []}
        self._names: set[str] = set()
        self._wanted: dict[str, Declaration] = {}
        self._declared: dict[str, Declaration] = {}
        self._demands: dict[str, str] = {}
        self._errors_seen: dict[str, str] = {}
        self._reading = asyncio.Lock()

    async def configure(self, config: dict[str, Any]) -> None:
        """Publish the config's policy, and read its models. If one fails, none of them changes."""
        # A Ray that an earlier release deployed has no policy.
        policy = Policy.model_validate_json(config.get("policy", "{}"))
        self._declarer.publish(policy, coming=config["names"])
        async with self._reading:
            self._config, self.errors = config, []
            results = await asyncio.gather(*map(self._read, config["declared"]))
            read = {app: declaration for app, declaration in results if declaration}
            self._declarer.file_errors = self.errors
            if self.errors:
                self._wanted = read | self._wanted
                return
            self._wanted, names = read, set(config["names"])
            self._declarer.forget(self._names - names)
            self._declarer.keep(names)
            self._names = names

    async def run(self) -> None:
        """Declare the models and relay their demand, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._declarer.run())
            group.create_task(self._retry_reading())
            while True:
                self._declared = {app: self._due(app) for app in self._wanted}
                self._declarer.declarations = list(self._declared.values())
                with contextlib.suppress(Exception):  # If Ray's store is down, try again.
                    await self._relay()
                await asyncio.sleep(_TICK_SECONDS)

    async def _read(self, model: dict[str, Any]) -> tuple[str, Declaration | None]:
        app, arguments = model["app"], model["arguments"]
        declaration = self._wanted.get(app)
        if not declaration or declaration.is_outdated(arguments):
            try:
                declaration = await Declaration.read(arguments, self._env)
            except SetupError as error:
                self.errors.append(f"{model['name']} cannot be served: {error}")
                log.error("%s", self.errors[-1])
                return app, None
        declaration.on_demand = model["on_demand"]
        return app, declaration

    async def _retry_reading(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if self.errors and not self._reading.locked():
                await self.configure(self._config)

    def _due(self, app: str) -> Declaration:
        """Return a model's new declaration, or its old one while only old workers are ready."""
        wanted, is_ready = self._wanted[app], self._declarer.has_ready_worker
        earlier = self._declared.get(app, wanted)
        return earlier if is_ready(earlier) and not is_ready(wanted) else wanted

    async def _relay(self) -> None:
        for app in self._demands.keys() - self._declared.keys():
            await asyncio.to_thread(kv_store.put, f"demand/{app}", "")
            del self._demands[app]
        for app, declaration in self._declared.items():
            if not declaration.on_demand:
                continue
            error = await asyncio.to_thread(kv_store.read, f"error/{app}") or ""
            # Each failure begins with its time, so that every controller sees a repeated one.
            if error != self._errors_seen.setdefault(app, error):
                self._errors_seen[app] = error
                declaration.fail(error.partition(" ")[2])
            awaited = "awaited" if self._declarer.is_awaited(declaration) else ""
            demand = "failed" if declaration.current_error else awaited
            if demand != self._demands.get(app):
                await asyncio.to_thread(kv_store.put, f"demand/{app}", demand)
                self._demands[app] = demand
