"""A process of scripted workers, one for each model in a file, that a test can kill."""

import asyncio
import sys
from pathlib import Path

import msgspec

from corral.protocol.profile import Profile
from corral.runtime.server import Stop, listen
from corral.settings import WorkerSettings
from corral.workers.sampling.grammar import Grammars
from corral.workers.worker import run_worker
from tests.support.scripted import ScriptedEngine


class Role(msgspec.Struct):
    """What one model says: a call, and an answer once its prompt has the call's result."""

    profile: Profile
    call: list[int]
    result: bytes
    answer: list[int]
    stall_after: int | None


class RecitingEngine(ScriptedEngine):
    """Fails where the script would not get past a real engine's grammar."""

    name = "synthetic"  # Or its worker would take the stall for a hang, and end by itself.

    def __init__(self, role):
        super().__init__(role.profile, 8192)
        self.role, self.stall_after = role, role.stall_after
        self._grammars = Grammars(role.profile, self.vocab_size)

    def _advance(self, submit, done):
        prompt = b"".join(map(self.tokenizer.bytes_of, submit.prompt_ids))
        self.script = self.role.answer if self.role.result in prompt else self.role.call
        if submit.grammar and done == len(self.script):
            matcher = self._grammars.matcher(submit)
            matcher.consume(self.script[len(submit.resume_ids) :])
            assert matcher.satisfied
        return super()._advance(submit, done)


async def main(controller, path):
    roles = msgspec.msgpack.decode(Path(path).read_bytes(), type=dict[str, Role])
    engines = {name: RecitingEngine(role) for name, role in roles.items()}
    async with asyncio.TaskGroup() as workers:
        for name, engine in engines.items():
            listener, settings = listen(), WorkerSettings(name=[name])
            places = {"controllers": [controller], "listener": listener, "url": listener.url}
            workers.create_task(
                run_worker(engine, engine.role.profile, settings, **places, stop=Stop())
            )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
