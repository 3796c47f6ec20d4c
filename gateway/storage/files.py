"""Files in the database. They are written and read a part at a time."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from sqlalchemy import Connection, Row, insert, select, update

from corral.errors import NotFound, StoreUnavailable, quote
from corral.gateway.storage.owned import ListPage, list_page, new_id, owned_by
from corral.gateway.storage.sweeping import discard, remove_parts
from corral.gateway.storage.tables import file_parts, files
from corral.runtime.database import Queries

PART_BYTES = 2**20

# A file whose writer has died is removed after this.
_UNFINISHED_SECONDS = 600


class FileWriter:
    """Writes a new file. Nobody sees it until `finish`."""

    def __init__(self, database: Queries, owner: str, name: str, purpose: str) -> None:
        self.id = new_id("file-")
        self.size = 0
        self._database = database
        self._row = {"id": self.id, "owner": owner, "name": name, "purpose": purpose}
        self._unwritten = bytearray()
        self._parts = 0

    def begin(self, connection: Connection, size: int) -> None:
        """Add the file's row, with the room that it is known to take."""
        now = time.time()
        times = {"created": now, "expires": now + _UNFINISHED_SECONDS}
        connection.execute(insert(files), self._row | times | {"size": size, "is_whole": False})

    async def write(self, data: bytes) -> None:
        self.size += len(data)
        self._unwritten += data
        if len(self._unwritten) >= PART_BYTES:
            await self._database.write(self._write_part)

    def finish(self, connection: Connection, seconds: float) -> Row[Any]:
        """Make the file visible, until `seconds` after it was begun."""
        self._write_part(connection)
        whole = self._its_row().values(size=self.size, is_whole=True)
        return connection.execute(
            whole.values(expires=files.c.created + seconds).returning(files)
        ).one()

    async def abandon(self) -> None:
        """Free the room of a file that could not be written, if the database allows that now."""
        with contextlib.suppress(StoreUnavailable):
            await self._database.write(discard, files, self.id)
            while await self._database.write(remove_parts, self.id):
                pass

    def _write_part(self, connection: Connection) -> None:
        kept = self._its_row().values(expires=time.time() + _UNFINISHED_SECONDS)
        connection.execute(kept.returning(files.c.id)).one()
        part = {"id": self.id, "number": self._parts, "data": bytes(self._unwritten)}
        connection.execute(insert(file_parts), part)
        self._parts += 1
        self._unwritten.clear()

    def _its_row(self) -> Any:
        return update(files).where(files.c.id == self.id)


def find_file(connection: Connection, owner: str, file_id: str, param: str) -> Row[Any]:
    """Return one of the owner's files, and keep it from being deleted during the transaction."""
    query = select(files).where(owned_by(files, owner), files.c.is_whole, files.c.id == file_id)
    if row := connection.execute(query.with_for_update(read=True)).first():
        return row
    raise NotFound(
        f"{param} is {quote(file_id)}, which is not stored. A file is kept for the key that made "
        "it, until it expires.",
        param=param,
    )


def list_files(
    connection: Connection, owner: str, purpose: str | None, page: ListPage
) -> tuple[list[Row[Any]], bool]:
    condition = owned_by(files, owner) & files.c.is_whole
    if purpose:
        condition &= files.c.purpose == purpose
    return list_page(connection, files, condition, page)


def delete_file(connection: Connection, owner: str, file_id: str) -> None:
    find_file(connection, owner, file_id, "file_id")
    discard(connection, files, file_id)


async def read_file(database: Queries, file_id: str, size: int) -> AsyncIterator[bytes]:
    """Yield a file's `size` bytes."""
    number = 0
    while size > 0:
        if (part := await database.read(_part, file_id, number)) is None:
            raise NotFound(f"{file_id} was deleted while it was being read.")
        yield part
        size, number = size - len(part), number + 1


def _part(connection: Connection, file_id: str, number: int) -> bytes | None:
    is_wanted = (file_parts.c.id == file_id) & (file_parts.c.number == number)
    data: bytes | None = connection.scalar(select(file_parts.c.data).where(is_wanted))
    return data
