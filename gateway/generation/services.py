"""The objects that all of a gateway's requests share."""

from corral.gateway.accounts.keyring import Keyring
from corral.gateway.accounts.ledger import Ledger
from corral.gateway.accounts.quotas import Quotas
from corral.gateway.constraints.pool import CompilerPool
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.fleet.gauges import FleetGauges
from corral.gateway.images.loader import ImageLoader
from corral.gateway.metrics import Metrics
from corral.gateway.threads import ThreadPools
from corral.runtime.redis import connect
from corral.settings import GatewaySettings


class Services:
    """Everything that running a request needs, made once for each gateway process."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.keyring = Keyring(settings.api_key, settings.keys)
        self.redis = connect(settings.redis) if settings.redis else None
        self.quotas = Quotas(Ledger(self.redis), settings.quota_wait)
        self.fleet = Fleet(settings.routing)
        self.compilers = CompilerPool(settings.limits)
        self.images = ImageLoader(settings.images, settings.limits)
        self.threads = ThreadPools()
        self.metrics = Metrics(FleetGauges(self.fleet))

    async def aclose(self) -> None:
        self.threads.close()
        await self.compilers.aclose()
        await self.images.aclose()
        await self.quotas.aclose()
        if self.redis:
            await self.redis.aclose()
