"""Gets each record's result from a gateway's batches, and reuses those of earlier runs.

A run keeps no state of its own. Its batches carry its digest, by which the next run finds them.
"""

import asyncio
import contextlib
import functools
import json
import secrets
from collections.abc import Awaitable, Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

from corral.cli.batch.progress import ProgressDisplay
from corral.cli.batch.requests import ServedModel
from corral.cli.batch.results import Result, read_result, without_line_number
from corral.cli.printing import note
from corral.client.errors import ConnectionBroken, Refused, UnexpectedReply, Unreachable
from corral.client.gateway import GatewayClient
from corral.errors import CorralError

Batch = dict[str, Any]
T = TypeVar("T")

_DIGEST_KEY = "corral_batch_digest"
_ROUND_KEY = "corral_batch_round"
_RUNNING = ("validating", "in_progress", "finalizing")
_UNFINISHED = (*_RUNNING, "cancelling")
# A larger file goes as several batches, so that each is within OpenAI's usual limits.
_MAX_LINES, _MAX_BYTES = 50_000, 100 * 2**20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2


class BatchFailed(CorralError):
    """The gateway would not run a batch. `index` is that of the record at fault, if one is."""

    def __init__(self, message: str, index: int | None) -> None:
        super().__init__(message)
        self.index = index


class BatchRunner:
    """Runs the lines of one file at a gateway."""

    def __init__(
        self,
        client: GatewayClient,
        model: ServedModel,
        lines: list[bytes],
        digest: str,
        *,
        as_json: bool,
    ) -> None:
        self._client = client
        self._model = model
        self._lines = lines
        self._digest = digest
        self._round = secrets.token_hex(8)
        """A run with --again begins a new one, so that older answers are never mixed in."""
        self._progress = ProgressDisplay(len(lines))
        self._as_json = as_json
        self._results: dict[int, Result] = {}
        self.has_batch = False
        """Whether the gateway may have a batch of this run."""

    async def run(self, *, again: bool) -> list[Result]:
        """Return a result for each line. Unless `again`, only those with no answer are sent."""
        async with self._client:
            with self._progress:
                was_cancelled = not again and await self._resume()
                if not was_cancelled and (unanswered := self._unanswered()):
                    await self._submit(unanswered)
        not_run = Result(error="The batch was cancelled before this record ran.")
        return [self._results.get(index, not_run) for index in range(len(self._lines))]

    async def cancel(self) -> int:
        """Cancel the run's batches that still run, and return how many there were."""
        async with self._client:
            earlier = await self._earlier_batches()
            running = [batch for batch in earlier if batch["status"] in _RUNNING]
            for batch in running:
                await self._client.call(f"/v1/batches/{batch['id']}/cancel", method="POST")
        return len(running)

    async def _resume(self) -> bool:
        """Take the results of earlier runs. Say whether a batch was cancelled during the wait."""
        earlier = await self._earlier_batches()
        if earlier:
            self.has_batch = True
            self._round = earlier[0]["metadata"].get(_ROUND_KEY, "")
        earlier = [
            batch for batch in earlier if batch["metadata"].get(_ROUND_KEY, "") == self._round
        ]
        unfinished = [batch for batch in earlier if batch["status"] in _UNFINISHED]
        running_ids = {batch["id"] for batch in earlier if batch["status"] in _RUNNING}
        for batch in unfinished:
            note(f"Going on with {batch['id']}, from an earlier run.")
        ended = {batch["id"]: batch for batch in await self._wait(unfinished)}
        for batch in earlier:
            if self._unanswered():
                await self._collect(ended.get(batch["id"], batch), sent=None)
        if kept := len(self._lines) - len(self._unanswered()):
            note(f"{kept} of {len(self._lines)} answers are from an earlier run.")
        return any(ended[batch_id]["status"] == "cancelled" for batch_id in running_ids)

    async def _submit(self, indexes: list[int]) -> None:
        """Run these lines in new batches, and take their results."""
        parts = list(self._split(indexes))
        created = [await self._create(part) for part in parts]
        for part, batch in zip(parts, await self._wait(created), strict=True):
            if batch["status"] == "failed":
                raise _failure(batch, part)
            await self._collect(batch, sent=part)

    def _unanswered(self) -> list[int]:
        return [index for index in range(len(self._lines)) if not self._is_answered(index)]

    def _is_answered(self, index: int) -> bool:
        return index in self._results and self._results[index].error is None

    def _split(self, indexes: list[int]) -> Iterator[list[int]]:
        part: list[int] = []
        size = 0
        for index in indexes:
            if part and (len(part) == _MAX_LINES or size + len(self._lines[index]) > _MAX_BYTES):
                yield part
                part, size = [], 0
            part.append(index)
            size += len(self._lines[index])
        yield part

    async def _earlier_batches(self) -> list[Batch]:
        """Return the batches that have this run's digest, newest first."""
        found: list[Batch] = []
        after = ""
        while True:
            page = await self._client.call(f"/v1/batches?limit=100{after}")
            found += (
                batch
                for batch in page["data"]
                if (batch.get("metadata") or {}).get(_DIGEST_KEY) == self._digest
            )
            if not page["has_more"]:
                return found
            after = f"&after={page['last_id']}"

    async def _create(self, indexes: list[int]) -> Batch:
        # Not retried, because a request whose reply was lost may have made a batch.
        content = b"".join(self._lines[index] for index in indexes)
        request = {
            "input_file_id": await self._client.upload("corral-batch.jsonl", content, "batch"),
            "endpoint": self._model.endpoint,
            "completion_window": "24h",
            "metadata": {_DIGEST_KEY: self._digest, _ROUND_KEY: self._round},
        }
        self.has_batch = True
        try:
            batch: Batch = await self._client.call("/v1/batches", request)
        except Refused:
            with contextlib.suppress(CorralError):
                await self._client.call(f"/v1/files/{request['input_file_id']}", method="DELETE")
            raise
        note(f"Sent {len(indexes)} of {len(self._lines)} records as {batch['id']}.")
        return batch

    async def _wait(self, batches: list[Batch]) -> list[Batch]:
        """Show the batches' progress until all have ended, and return them as they then are."""
        pauses = _pauses()
        while batches:
            self._show(batches)
            if not any(batch["status"] in _UNFINISHED for batch in batches):
                break
            await asyncio.sleep(next(pauses))
            batches = [await self._refresh(batch) for batch in batches]
        return batches

    def _show(self, batches: list[Batch]) -> None:
        counts = [batch["request_counts"] for batch in batches]
        # A batch has no total until it is validated.
        if all(count["total"] for count in counts):
            elsewhere = max(0, len(self._lines) - sum(count["total"] for count in counts))
            self._progress.update(
                elsewhere + sum(count["completed"] for count in counts),
                sum(count["failed"] for count in counts),
            )
        obstacles = (batch.get("waiting_for") for batch in batches)
        self._progress.waiting_for(next(filter(None, obstacles), None))

    async def _refresh(self, batch: Batch) -> Batch:
        if batch["status"] not in _UNFINISHED:
            return batch
        path = f"/v1/batches/{batch['id']}"
        latest: Batch = await self._retrying(lambda: self._client.call(path))
        return latest

    async def _collect(self, batch: Batch, *, sent: list[int] | None) -> None:
        """Take a finished batch's results for the lines that have no answer yet.

        `sent` has the indexes of the batch's lines, or is None if an earlier run made the batch.
        """
        for file_id in filter(None, (batch.get("output_file_id"), batch.get("error_file_id"))):
            try:
                content = await self._retrying(functools.partial(self._client.download, file_id))
            except Refused as error:
                if sent or error.http_status != HTTPStatus.NOT_FOUND:
                    raise
                note(f"A file of results of {batch['id']} is no longer stored.")
                continue
            for line in map(json.loads, content.splitlines()):
                # A line that the gateway could not parse has failed, and has only its number.
                if line["custom_id"] is not None:
                    index = int(line["custom_id"])
                elif sent:
                    index = sent[line["line"] - 1]
                else:
                    continue
                if not self._is_answered(index):
                    revision = self._model.revision
                    self._results[index] = read_result(line, revision, as_json=self._as_json)

    async def _retrying(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call while the gateway is away. A batch outlives its gateway."""
        pauses = _pauses()
        while True:
            try:
                return await call()
            except CorralError as error:
                if not _is_temporary(error):
                    raise
                reason = (
                    str(error)
                    if isinstance(error, Refused)
                    else f"{self._client.url} does not answer."
                )
                self._progress.waiting_for(f"{reason} The batch is kept.")
            await asyncio.sleep(next(pauses))


def _pauses() -> Iterator[float]:
    """Yield growing pauses, so that a short batch returns soon and a long one is seldom polled."""
    seconds = _FIRST_PAUSE_SECONDS
    while True:
        yield seconds
        seconds = min(1.3 * seconds, _LONGEST_PAUSE_SECONDS)


def _is_temporary(error: CorralError) -> bool:
    if isinstance(error, Refused):
        return error.http_status in (429, 502, 503, 504)
    if isinstance(error, UnexpectedReply):  # A proxy in front of a gateway that is away.
        return (error.failure or "").startswith("HTTP 5")
    return isinstance(error, Unreachable | ConnectionBroken)


def _failure(batch: Batch, indexes: list[int]) -> BatchFailed:
    errors = (batch.get("errors") or {}).get("data") or [{"message": "It gave no reason."}]
    line = errors[0].get("line")
    return BatchFailed(
        f"the gateway did not run {batch['id']}. {without_line_number(errors[0]['message'])}",
        indexes[line - 1] if line else None,
    )
