"""What the controllers have told a gateway, put together."""

from corral.protocol.membership import ModelInfo, Snapshot


class Catalog:
    """The model names and the workers that the controllers list.

    A name that has had a ready worker stays until it is forgotten on purpose, because a controller
    may restart empty.
    """

    def __init__(self) -> None:
        self.models: dict[str, ModelInfo] = {}
        self.unreachable: set[str] = set()
        self.snapshots: dict[str, Snapshot] = {}
        """Each controller's latest."""

    def update(self, controller: str, snapshot: Snapshot) -> None:
        self.unreachable.discard(controller)
        self.snapshots[controller] = snapshot
        current = self._current()
        forgotten = {name for each in current for name in each.forgotten}
        kept = [m for m in self.models.values() if not (m.provisional or m.name in forgotten)]
        listed = [model for each in (*current, snapshot) for model in each.models]
        provisional = [model for model in listed if model.provisional]
        established = [model for model in listed if not model.provisional]
        self.models = {model.name: model for model in (*provisional, *kept, *established)}

    @property
    def file_errors(self) -> list[str]:
        return sorted({error for each in self._current() for error in each.file_errors})

    def lists_worker(self, worker_id: str) -> bool:
        return any(worker.id == worker_id for each in self._current() for worker in each.workers)

    def controllers_with(self, revision: str) -> list[str]:
        """Return the controllers that list a revision, the reachable ones first."""
        return [
            controller
            for controller in sorted(self.snapshots, key=self.unreachable.__contains__)
            if revision in self.snapshots[controller].revisions
        ]

    def _current(self) -> list[Snapshot]:
        """Return the snapshots, without an unreachable controller's while another one answers."""
        heard = (self.snapshots.keys() - self.unreachable) or self.snapshots.keys()
        return [self.snapshots[controller] for controller in sorted(heard)]
