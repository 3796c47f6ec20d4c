import asyncio

from corral.runtime import priority


def test_jobs_pause_for_a_first_token_but_not_for_ever(monkeypatch):
    async def check():
        live = priority.LivePriority()
        monkeypatch.setattr(priority, "_LONGEST_PAUSE_SECONDS", 3600)
        with live.starting():
            job = asyncio.create_task(live.give_way())
            await asyncio.sleep(0.01)
            assert not job.done()
        await job
        monkeypatch.setattr(priority, "_LONGEST_PAUSE_SECONDS", 0.01)
        live = priority.LivePriority()
        with live.starting():
            await live.give_way()

    asyncio.run(check())
