"""The objects that all of a gateway's requests share."""

import asyncio
from collections import Counter

from corral.gateway.accounts.billing import Accounts
from corral.gateway.accounts.directory import Directory
from corral.gateway.audio.recording import RecordingLoader
from corral.gateway.constraints.pool import CompilerPool
from corral.gateway.documents.loader import DocumentLoader
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.fleet.load import FleetGauges, LoadHistory
from corral.gateway.generation.job_memory import JobMemory
from corral.gateway.images.loader import ImageLoader
from corral.gateway.metrics import Metrics
from corral.gateway.providers.client import ProviderClient
from corral.gateway.storage import schema
from corral.runtime.database import Database
from corral.runtime.redis import connect
from corral.runtime.threads import ThreadPools
from corral.runtime.tracing import Tracer
from corral.settings import GatewaySettings


class Services:
    """Everything that running a request needs, made once for each gateway process."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.buffered_bytes = Counter[str]()
        """The big bodies of each tenant's live requests."""
        self.job_memory = JobMemory(self.buffered_bytes, settings.max_buffered_bytes)
        self.redis = connect(settings.redis) if settings.redis else None
        self.database = Database(settings.storage.database, schema.is_current, schema.migrate)
        self.metrics = Metrics()
        self.tracer = Tracer("corral-gateway")
        self.accounts = Accounts(self.database, self.redis, self.metrics, settings.quota_wait)
        self.fleet = Fleet(settings.routing)
        self.directory = Directory(settings, self.database, self.fleet)
        self.history = LoadHistory(self.fleet)
        self.compilers = CompilerPool(settings.limits)
        self.images = ImageLoader(settings.images, settings.limits)
        self.documents = DocumentLoader(settings.limits)
        self.recordings = RecordingLoader(settings.limits)
        self.providers = ProviderClient()
        self.threads = ThreadPools()
        self.job_threads = ThreadPools()
        self.metrics.expose(FleetGauges(self.fleet))

    async def aclose(self) -> None:
        self.threads.close()
        self.job_threads.close()
        await self.compilers.aclose()
        await self.images.aclose()
        await self.documents.aclose()
        await self.recordings.aclose()
        await self.providers.aclose()
        await self.accounts.aclose()
        await self.database.aclose()
        await asyncio.to_thread(self.tracer.close)
        if self.redis:
            await self.redis.aclose()
