"""What Ray Serve runs: each replica is the thin parent of an ordinary Corral process."""

import asyncio
import contextlib
import os
import secrets
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any

import httpx
import ray
from ray import serve

from corral.deploy import kv_store, on_demand
from corral.deploy.local_ray import HOME_VARIABLE
from corral.deploy.scaling import replicas_for
from corral.protocol.cluster_token import MONITOR_VARIABLE, TOKEN_VARIABLE
from corral.protocol.controller_client import ControllerClient
from corral.runtime.child import Child
from corral.runtime.server import free_port
from corral.secret_values import CLIENT_KEY_VARIABLE

_REMOVAL_SECONDS = 30


def build(args: dict[str, Any]) -> Any:
    """Return the Serve application of one part.

    Serve calls this once for each version of a part, so the time orders the versions.
    """
    return Replica.bind(args, generation=int(time.time()))  # type: ignore[attr-defined]


def by_sequences(context: Any) -> tuple[float, dict[str, Any]]:
    """Return how many replicas the running and waiting sequences need.

    This is the autoscaling policy. Serve's own counts its requests, and none pass through it.
    """
    sequences = (context.aggregated_metrics or {}).get("sequences")
    if not sequences:
        wanted = context.target_num_replicas
    else:
        target = context.config.get_target_ongoing_requests()
        wanted = max(replicas_for(sum(sequences.values()), target), 1)
    if context.config.min_replicas or wanted > 1:
        return wanted, {"used_at": context.current_time}

    # A model on demand: it has one replica or none.
    app, now = context.app_name, context.current_time
    if on_demand.has_failed(app):
        return 0, {}
    if not wanted:
        return int(on_demand.is_awaited(app)), {"used_at": now}
    is_used = not sequences or any(sequences.values())  # One that loads reports none.
    used_at = now if is_used else context.policy_state.get("used_at", now)
    return int(now - used_at <= context.config.downscale_delay_s), {"used_at": used_at}


@serve.deployment(max_constructor_retry_count=2)
class Replica:
    """Runs one role as a child process, and reports its health and load to Serve."""

    async def __init__(self, args: dict[str, Any], generation: int) -> None:  # type: ignore[misc]
        self._role, self._gateway = args["role"], ""
        self._failed_at: float | None = None
        self._outputs = 0
        self._folder = tempfile.TemporaryDirectory(prefix="corral-")
        self._controller_file = Path(self._folder.name) / "controller"
        self._last_lines = deque[str](maxlen=20)
        flags, env = await self._command(args, generation)
        self._http = httpx.AsyncClient(
            base_url=self._url,
            headers={"authorization": f"Bearer {self._secret}"},
            timeout=2,
            trust_env=False,
            verify=False,  # Our own child on our own node, under a name that its certificate lacks.
        )
        self._child = await Child.start([self._role, *flags], env, stderr=asyncio.subprocess.PIPE)
        self._relaying = asyncio.create_task(self._relay_log())
        self._syncing = asyncio.create_task(self._sync_addresses())
        self._app = serve.get_replica_context().app_name
        was_awaited = self._role == "worker" and on_demand.is_awaited(self._app)
        try:
            while not await self._get("/" if self._role == "ui" else "/health"):
                await self.check_health()
                await asyncio.sleep(0.2)
        except RuntimeError as error:
            if not was_awaited:
                raise
            # Serve would retry, and then give up for good. So the policy removes this replica.
            on_demand.report_failure(self._app, self._child.told("error") or str(error))
            self._failed_at = time.monotonic()
        if self._role == "controller":
            controller = ControllerClient(self._url, token=self._secret)
            self._models = on_demand.ClusterModels(controller, env)
            self._declaring = asyncio.create_task(self._models.run())
        if self._role == "worker" and not self._failed_at:
            # Give gateways time to link to it before Serve stops its predecessor.
            await asyncio.sleep(1)

    async def reconfigure(self, config: dict[str, Any]) -> None:
        """Take the models that the controller's replica declares."""
        await self._models.configure(config)

    async def check_health(self) -> None:
        if self._failed_at and time.monotonic() < self._failed_at + _REMOVAL_SECONDS:
            return
        has_moved = self._gateway and self._gateway != kv_store.read("gateway")
        if has_moved and not await self._get(f"{self._gateway}/health"):
            raise RuntimeError("The UI's gateway has moved, so the UI must start again.")
        if self._child.process.returncode is not None:
            await self._child.stop(grace=0)
            await self._relaying
            reason = self._child.told("error") or (self._last_lines or [""])[-1]
            raise RuntimeError(f"The {self._role} {self._child.exit_description}. {reason}")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        response = await self._get("/health")
        load = response.json() if response else {}
        # A short request may have come and gone since the last look.
        outputs, self._outputs = self._outputs, load.get("outputs", 0)
        sequences = load.get("running", 0) + load.get("waiting", 0)
        return {"sequences": max(sequences, int(outputs != self._outputs))}

    async def report(self) -> dict[str, Any] | None:
        """Return the replica's URL. A gateway adds its `/status`, or gives None if that fails.

        A controller adds why any models could not be declared.
        """
        if self._role == "controller":
            return {"url": self._url, "errors": self._models.errors}
        if self._role != "gateway":
            return {"url": self._url}
        response = await self._get("/status")
        return {"url": self._url, **response.json()} if response else None

    async def __del__(self) -> None:
        if child := getattr(self, "_child", None):
            self._syncing.cancel()
            # The child has its own drain timeout, and Serve's shutdown timeout is the real limit.
            await child.stop(grace=3600)
        self._folder.cleanup()

    async def _command(
        self, args: dict[str, Any], generation: int
    ) -> tuple[list[str], dict[str, str]]:
        """Choose the child's address, and return its flags and environment variables."""
        env, flags = kv_store.environment(args), args.get("flags", [])
        node = ray.util.get_node_ip_address()
        if home := os.environ.get(HOME_VARIABLE):
            env["HOME"] = home
        if not ray.get_gpu_ids():
            env["CUDA_VISIBLE_DEVICES"] = ""  # Ray sets it only for a replica that has some.
        self._secret = env[TOKEN_VARIABLE]
        given = dict(flag.partition("=")[::2] for flag in flags)
        host = given.get("--host", "127.0.0.1") if "port" in args else node
        port = args.get("port") or free_port()
        reachable = node if host in ("0.0.0.0", "::") else host
        reachable = f"[{reachable}]" if ":" in reachable else reachable
        self._url = f"{'https' if '--tls-cert' in given else 'http'}://{reachable}:{port}"

        ours = [f"--host={host}", f"--port={port}"]
        if self._role == "ui":
            while not (gateway := kv_store.read("gateway")):
                await asyncio.sleep(0.5)
            self._gateway = gateway
            ours.append(f"--url={gateway}")
        elif self._role != "controller":
            ours.append(f"--controller=@{self._controller_file}")
        if self._role == "worker":
            ours.append(f"--generation={generation}")
        if self._role == "gateway":
            self._secret = env[MONITOR_VARIABLE] = secrets.token_urlsafe(32)
            # Named by a flag, the file's key counts beside a key file too.
            if file_key := args.get("env", {}).get(CLIENT_KEY_VARIABLE):
                ours.append(f"--api-key={file_key}")
        return [*ours, *flags], env

    async def _sync_addresses(self) -> None:
        """Publish a controller's or gateway's URL, and keep the child's controller file current."""
        while True:
            with contextlib.suppress(Exception):  # If Ray's store is down, keep the last values.
                if self._role in ("controller", "gateway"):
                    await asyncio.to_thread(kv_store.put, self._role, self._url)
                if controller := await asyncio.to_thread(kv_store.read, "controller"):
                    draft = self._controller_file.with_suffix(".new")
                    draft.write_text(controller)
                    draft.replace(self._controller_file)
            await asyncio.sleep(1)

    async def _relay_log(self) -> None:
        assert self._child.process.stderr
        while output := await self._child.process.stderr.read(2**16):
            text = output.decode(errors="replace")
            sys.stderr.write(text)
            self._last_lines += filter(None, text.splitlines())

    async def _get(self, path: str) -> httpx.Response | None:
        with contextlib.suppress(httpx.HTTPError):
            return (await self._http.get(path)).raise_for_status()
        return None
