"""Makes the refusals that cost nothing before the work on a request's input."""

from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.protocol.profile import Kind


async def pool_to_run(context: RequestContext, name: str | None, kind: Kind) -> Pool:
    """Return the pool for a request that is to reach a worker.

    A spent quota is refused here if the request is large. A small one is quicker to prepare than
    the quota is to ask twice.
    """
    pool = context.find_pool(name, kind)
    if not context.threads.is_small:
        await context.bill.check(context.key)
    return pool
