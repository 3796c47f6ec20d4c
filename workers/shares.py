"""Decides which tenant's sequences a worker takes on, and whose it pauses to make room."""

from collections import Counter


class Shares:
    """Each tenant's sequences on one worker. One counts as running from its first output."""

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._tenants: dict[int, str] = {}
        self._running: dict[int, str] = {}
        """In the order in which they started."""
        self._counts, self._running_counts = Counter[str](), Counter[str]()

    def __len__(self) -> int:
        return len(self._tenants)

    def __contains__(self, submit_id: int) -> bool:
        return submit_id in self._tenants

    @property
    def are_all_starting(self) -> bool:
        """Whether there are sequences, and none has had an output yet."""
        return bool(self._tenants) and not self._running

    def add(self, submit_id: int, tenant: str) -> None:
        self._tenants[submit_id] = tenant
        self._counts[tenant] += 1

    def note_output(self, submit_id: int) -> None:
        if submit_id not in self._running:
            tenant = self._running[submit_id] = self._tenants[submit_id]
            self._running_counts[tenant] += 1

    def remove(self, submit_id: int) -> None:
        tenant = Counter([self._tenants.pop(submit_id)])
        self._counts -= tenant
        if self._running.pop(submit_id, None) is not None:
            self._running_counts -= tenant

    def has_room_for(self, tenant: str, *, running: int, is_resumed: bool) -> bool:
        """Return whether the queue takes another sequence of this tenant.

        A full queue still takes an answer that has begun, and a tenant up to its share, or one
        could lock the others out.
        """
        waiting = len(self._tenants) - running
        if waiting < self._max_waiting:
            return True
        share = self._max_waiting / (len(self._counts) + (tenant not in self._counts))
        return waiting < 2 * self._max_waiting and (is_resumed or self._counts[tenant] < share)

    def to_pause(self) -> int | None:
        """Return a running sequence whose slot a waiting tenant with far fewer should have.

        It is the youngest of the tenant with the most, which has the least to compute again.
        """
        running = self._running_counts
        waiting = self._counts - running
        if not (running and waiting):
            return None
        ((heaviest, most),) = running.most_common(1)
        if most - min(running[tenant] for tenant in waiting) < 2:
            return None
        return next(key for key in reversed(self._running) if self._running[key] == heaviest)
