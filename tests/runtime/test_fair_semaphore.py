"""Tenants take turns at a semaphore."""

import asyncio

from corral.runtime.fair_semaphore import FairSemaphore


def test_a_newcomer_goes_next_and_a_cancelled_waiter_leaks_no_slot():
    async def run():
        slots, order = FairSemaphore(1), []

        async def work(name):
            async with slots.turn(name[0]):
                order.append(name)
                await asyncio.sleep(0)
                await asyncio.sleep(0)

        names = ["a1", "a2", "a3", "a4", "b1", "c1", "b2"]
        tasks = {name: asyncio.create_task(work(name)) for name in names}
        await asyncio.sleep(0)
        tasks["a2"].cancel()
        await asyncio.wait(tasks.values())
        return order

    assert asyncio.run(run()) == ["a1", "b1", "c1", "a3", "b2", "a4"]
