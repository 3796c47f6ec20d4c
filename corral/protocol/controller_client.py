"""The controller's routes, as workers and gateways call them."""

import ssl
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

import httpx
from msgspec import DecodeError, json

from corral.errors import CorralError, NameInUse, RevisionConflict, SetupError, first_line
from corral.protocol.cluster_token import cluster_headers
from corral.protocol.membership import API_PREFIX, WATCH_SECONDS, Report, Snapshot, WorkerInfo
from corral.protocol.profile import Profile


class ControllerAway(CorralError):
    """The controller did not answer, or not as a controller does. It may be back soon."""


class UnreadableProfile(CorralError):
    """A profile is not in a format that this version of Corral reads."""


class ControllerClient:
    """Calls one controller. A failure that may pass raises `ControllerAway`."""

    def __init__(self, address: str, token: str | None = None) -> None:
        self.address = self.url = address
        """A URL, or @ and a file that holds the current one, for a controller that moves."""
        self._http = httpx.AsyncClient(
            headers=cluster_headers(token),
            timeout=10,
            trust_env=False,
            verify=ssl.create_default_context() if address.startswith("https") else True,
        )

    async def heartbeat(self, worker: WorkerInfo, profile: Profile) -> None:
        """Register or renew, and publish the profile if this controller lacks it."""
        await self._put(f"/workers/{worker.id}", json.encode(worker), [profile])

    async def report(self, report: Report, profiles: Iterable[Profile] = ()) -> None:
        """Send or renew a report, and publish its models' profiles if this controller lacks any."""
        await self._put(f"/reports/{report.id}", json.encode(report), profiles)

    async def leave(self, worker_id: str) -> None:
        """Remove a worker's registration."""
        await self._call("DELETE", f"/workers/{worker_id}", seconds=1)

    async def snapshot(self, after: str) -> Snapshot:
        """Return a snapshot once its version differs from `after`, or when the watch times out."""
        response = await self._call("GET", f"/snapshot?after={after}", seconds=WATCH_SECONDS + 5)
        try:
            return json.decode(response.content, type=Snapshot)
        except DecodeError as error:
            raise ControllerAway(f"{self.url} sent no valid snapshot: {error}") from error

    async def profile(self, revision: str) -> Profile:
        response = await self._call("GET", f"/profiles/{revision}")
        try:
            return json.decode(response.content, type=Profile)
        except DecodeError as error:
            raise UnreadableProfile(f"This version cannot read it: {error}.") from error

    async def forget(self, name: str) -> None:
        """Remove a model's name, or raise `NameInUse`."""
        path = f"/models/{quote(name, safe='')}"
        if not (response := await self._call("DELETE", path, accept=NameInUse.status)).is_success:
            raise NameInUse(response.text, param="model")

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _put(self, path: str, body: bytes, profiles: Iterable[Profile]) -> None:
        response = await self._call("PUT", path, body, accept=httpx.codes.FAILED_DEPENDENCY)
        if not response.is_success:
            for profile in profiles:
                await self._call("PUT", f"/profiles/{profile.revision}", json.encode(profile))
            await self._call("PUT", path, body)

    async def _call(
        self, method: str, path: str, body: bytes = b"", *, accept: int = 0, seconds: float = 10
    ) -> httpx.Response:
        try:
            if self.address.startswith("@"):
                self.url = Path(self.address[1:]).read_text().strip()
            response = await self._http.request(
                method, f"{self.url}{API_PREFIX}{path}", content=body, timeout=seconds
            )
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise ControllerAway(
                f"The controller at {self.url} does not answer ({first_line(error)})"
            ) from error
        if response.is_success or response.status_code == accept:
            return response
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise SetupError(f"The controller at {self.url} says: {response.text}")
        if response.status_code == RevisionConflict.status:
            raise RevisionConflict(response.text)
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            raise ControllerAway(f"The controller at {self.url} says: {response.text[:200]}")
        raise ControllerAway(
            f"{self.url} answers {response.status_code}; is it a controller, and of this release?"
        )
