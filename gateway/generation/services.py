"""What all of a gateway's requests share."""

from dataclasses import replace

from corral.gateway.accounts.keys import Keyring
from corral.gateway.accounts.quotas import Quotas
from corral.gateway.api.responses.store import ResponseStore
from corral.gateway.constraints.pool import Checker
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.fleet.routing import Router
from corral.gateway.metrics import Metrics
from corral.runtime.redis import connect
from corral.settings import GatewaySettings


class Services:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.hurried_limits = replace(
            settings.limits,
            max_template_seconds=min(settings.limits.max_template_seconds, 0.002),
        )
        """For work on the event loop."""
        self.keyring = Keyring(settings.api_key, settings.keys)
        self._redis = connect(settings.redis) if settings.redis else None
        self.quotas = Quotas(self._redis)
        self.responses = ResponseStore(self._redis, settings.store_bytes, settings.store_seconds)
        self.fleet = Fleet()
        self.router = Router(settings.routing)
        self.checker = Checker(settings.limits)
        self.metrics = Metrics(self.fleet)

    async def aclose(self) -> None:
        await self.checker.aclose()
        await self.quotas.aclose()
        if self._redis:
            await self._redis.aclose()
