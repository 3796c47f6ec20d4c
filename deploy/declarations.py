"""Declares a cluster file's models to the controller, so that they exist without a worker.

`corral serve` and Ray both use this, and learn from it which models requests wait for.
"""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import time
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec import Struct, json
from msgspec.structs import replace

from corral.errors import CorralError, NameInUse, SetupError
from corral.policy import Policy
from corral.policy.routes import Traits
from corral.protocol.controller_client import ControllerClient
from corral.protocol.membership import (
    HEARTBEAT_SECONDS,
    ModelInfo,
    Report,
    Snapshot,
    WorkerInfo,
    fingerprint,
)
from corral.protocol.profile import Profile
from corral.runtime.child import Child
from corral.runtime.files import stamp_of
from corral.runtime.waiting import wait_at_most

log = logging.getLogger(__name__)

# After a failed load, requests get its error for this long. The time doubles with each failure.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10, 300
_FOLDERS = re.compile(r"(?<![\w:/.])/(?:[^\s/]+/)+")
_PATH = re.compile(r"(?:--chat-template=|--lora=[^=]*=)?(/.*)")
_DESCRIBING = asyncio.Semaphore(min(os.cpu_count() or 1, 8))
_READERS = WeakValueDictionary[Hashable, "_Reader"]()


class Description(Struct, frozen=True):
    """A model's profile, and an entry for each of its names."""

    profile: Profile
    models: list[ModelInfo]


class DescribedEntry(Struct, frozen=True):
    """A line that `corral describe` prints."""

    profile: Profile | None
    """None if an earlier line has it, as it takes megabytes."""
    models: list[ModelInfo]


@dataclass(eq=False)
class Declaration:
    """One model of a cluster file, with its adapters."""

    arguments: list[str]
    """Those of `corral describe`."""
    env: dict[str, str]
    description: Description
    stamps: list[object]
    """Of the local files that it was read from."""
    on_demand: bool = False
    is_doubtful: bool = False
    """A worker has failed to load it, perhaps because it has changed on the hub."""
    error: str = ""
    retry_at: float = 0
    pause: float = 0

    @classmethod
    async def read(cls, arguments: list[str], env: dict[str, str]) -> "Declaration":
        """Read a model's small files and adapters, or raise why they cannot be served."""
        stamps = _stamps(arguments)
        return cls(arguments, env, await _describe(arguments, env), stamps)

    @property
    def names(self) -> list[str]:
        """The model's names, and then its adapters'."""
        return [model.name for model in self.description.models]

    @property
    def revision(self) -> str:
        return self.description.profile.revision

    @property
    def current_error(self) -> str:
        """Why the model failed to load, or "" once that may be tried again."""
        return self.error if time.monotonic() < self.retry_at else ""

    def is_outdated(self, arguments: list[str]) -> bool:
        """Return whether the model must be read again when its cluster file is applied."""
        return self.is_doubtful or (arguments, _stamps(arguments)) != (self.arguments, self.stamps)

    def fail(self, error: str) -> None:
        """Have the requests that wait for the model, and those of the next while, get an error."""
        self.is_doubtful = True
        self.pause = min(self.pause * 2 or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        # Clients learn the cause, but not where the server keeps its files.
        self.error, self.retry_at = _FOLDERS.sub("", error), time.monotonic() + self.pause

    def traits(self) -> dict[str, Traits]:
        """Return, for each of its names, what a route needs to know."""
        kind = self.description.profile.kind
        return {
            model.name: Traits(model.name, kind, fingerprint(model.revision, model.adapter))
            for model in self.description.models
        }

    def entries(self) -> list[ModelInfo]:
        changes = {"on_demand": self.on_demand, "error": self.current_error}
        return [replace(model, **changes) for model in self.description.models]


class Declarer:
    """Keeps one controller told of the declarations, and follows what it knows."""

    def __init__(self, controller: ControllerClient) -> None:
        self.declarations: list[Declaration] = []
        self.file_errors: list[str] = []
        """Why the cluster file is not, or not wholly, in force."""
        self.policy = Policy()
        """The latest that was given to `publish`."""
        self._in_force = Policy()
        self._coming: Collection[str] = ()
        """The names of the models that are being loaded for it."""
        self._policy_text, self._policy_time = "", 0.0
        self._controller = controller
        self._id = f"d-{secrets.token_hex(4)}"
        self._snapshot = Snapshot("", [], [])
        self._to_forget: set[str] = set()
        self._checked_workers: set[str] = set()

    def publish(self, policy: Policy, coming: Collection[str] = ()) -> None:
        """Have gateways apply this policy. A name waits for the models that are new to it."""
        self.policy, self._coming = policy, coming
        self._advance_policy()

    def forget(self, names: Iterable[str]) -> None:
        """Have the controller forget these names, as soon as their workers have gone."""
        self._to_forget |= set(names)

    def keep(self, names: Iterable[str]) -> None:
        """Take back `forget` for these names."""
        self._to_forget -= set(names)

    def is_awaited(self, declaration: Declaration) -> bool:
        """Return whether requests wait for a model that may be loaded now."""
        waiting = self._snapshot.waiting
        return not declaration.current_error and any(map(waiting.get, declaration.names))

    def has_ready_worker(self, declaration: Declaration) -> bool:
        return any(each.revision == declaration.revision for each in self._ready(declaration))

    def is_published(self) -> bool:
        """Return whether the controller lists the policy and every declaration as they are now."""
        has_policy = self._snapshot.policy == self._policy_text
        return has_policy and all(entry in self._snapshot.models for entry in self._entries())

    async def run(self) -> None:
        """Report and follow until cancelled."""
        async with contextlib.aclosing(self._controller), asyncio.TaskGroup() as group:
            group.create_task(self._report())
            while True:
                try:
                    self._snapshot = await self._controller.snapshot(self._snapshot.version)
                except CorralError:  # It is starting, or its Redis is away.
                    await asyncio.sleep(0.25)
                if self._in_force is not self.policy:
                    self._advance_policy()
                for declaration in self.declarations:
                    if self.has_ready_worker(declaration):
                        declaration.retry_at = declaration.pause = 0
                    elif unseen := {w.id for w in self._ready(declaration)} - self._checked_workers:
                        self._checked_workers |= unseen
                        group.create_task(_read_again(declaration))

    async def _report(self) -> None:
        while True:
            report = self._current_report()
            profiles = [each.description.profile for each in self.declarations]
            with contextlib.suppress(CorralError):
                await self._controller.report(report, profiles)
                for name in sorted(self._to_forget):
                    with contextlib.suppress(NameInUse):
                        await self._controller.forget(name)
                        self._to_forget.discard(name)
            await wait_at_most(HEARTBEAT_SECONDS, self._changed_from(report))

    async def _changed_from(self, report: Report) -> None:
        while self._current_report() == report:
            await asyncio.sleep(0.1)

    def _advance_policy(self) -> None:
        workers, models = self._snapshot.workers, self._snapshot.models
        ready = {name for each in workers if each.state == "ready" for name in each.names}
        answering = {each.name for each in models if each.on_demand or each.base in ready}
        self._in_force = self.policy.as_far_as_ready(
            self._in_force, ready | answering, self._coming
        )
        text = self._in_force.model_dump_json(exclude_defaults=True)
        if text != self._policy_text:
            self._policy_text, self._policy_time = text, time.time()

    def _current_report(self) -> Report:
        return Report(
            self._id,
            declared=self._entries(),
            file_errors=self.file_errors,
            policy=self._policy_text,
            policy_time=self._policy_time,
        )

    def _entries(self) -> list[ModelInfo]:
        """Return an entry for each name, although two models of a file may share one."""
        entries = {entry.name: entry for each in self.declarations for entry in each.entries()}
        return list(entries.values())

    def _ready(self, declaration: Declaration) -> list[WorkerInfo]:
        name, workers = declaration.names[0], self._snapshot.workers
        return [each for each in workers if each.state == "ready" and name in each.names]


def _stamps(arguments: list[str]) -> list[object]:
    """Return a stamp for each file that the arguments name, or that is in a folder they name."""
    found = (_PATH.fullmatch(argument) for argument in arguments)
    paths = [Path(match[1]) for match in found if match]
    return [stamp_of(file) for path in paths for file in (path, *sorted(path.glob("*")))]


async def _read_again(declaration: Declaration) -> None:
    """Follow a model whose worker found other files than were declared, such as a newer commit."""
    try:
        declaration.description = await _describe(declaration.arguments, declaration.env)
    except SetupError as error:
        log.warning("%s has changed, and cannot be read again: %s", declaration.names[0], error)


async def _describe(arguments: list[str], env: dict[str, str]) -> Description:
    """Describe a model in a process, since that takes seconds and may run its code.

    The entries of one checkpoint that are asked for together share that process.
    """
    key = arguments[-1], "--trust-remote-code" in arguments, tuple(env.items())
    reader = _READERS.get(key)
    if reader is None or not reader.takes_entries:
        reader = _READERS[key] = _Reader(env)
    return await reader.describe(arguments)


class _Reader:
    """Describes entries of one checkpoint. It stops when nobody waits for any of them."""

    def __init__(self, env: dict[str, str]) -> None:
        self.takes_entries = True
        self._env = env
        self._unread: list[tuple[list[str], asyncio.Future[Description]]] = []
        self._waiting = 0
        self._task = asyncio.create_task(self._read_all())

    async def describe(self, arguments: list[str]) -> Description:
        result = asyncio.Future[Description]()
        self._unread.append((arguments, result))
        self._waiting += 1
        try:
            return await result
        finally:
            self._waiting -= 1
            if not self._waiting:
                self.takes_entries = False
                self._task.cancel()
                await asyncio.wait([self._task])

    async def _read_all(self) -> None:
        async with _DESCRIBING:
            self.takes_entries = False
            while self._unread:
                try:
                    await self._read_until_failure()
                except Exception as error:  # It is the fault of the entry that was being read.
                    _, result = self._unread.pop(0)
                    if not result.done():
                        result.set_exception(error)

    async def _read_until_failure(self) -> None:
        first, *others = (arguments for arguments, _ in self._unread)
        also = [f"--also={json.encode(arguments).decode()}" for arguments in others]
        command = ["describe", *also, *first]
        child = await Child.start(command, self._env, stdout=asyncio.subprocess.PIPE)
        try:
            output, _ = await child.process.communicate()
        finally:
            await child.stop(grace=0)
        profiles: dict[str, Profile] = {}
        for line in output.split(b"\n")[:-1]:
            entry = json.decode(line, type=DescribedEntry)
            if entry.profile:
                profiles[entry.profile.revision] = entry.profile
            description = Description(profiles[entry.models[0].revision], entry.models)
            _, result = self._unread.pop(0)
            if not result.done():
                result.set_result(description)
        if self._unread:
            raise SetupError(child.told("error") or f"Reading it {child.exit_description}.")
