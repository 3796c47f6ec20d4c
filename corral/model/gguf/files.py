"""The GGUF files of one model, in a folder or on the hub."""

import functools
import glob
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from corral.errors import SetupError
from corral.model import hub
from corral.model.gguf.header import Header, read_header
from corral.model.gguf.names import parts_of


@dataclass(frozen=True, eq=False)
class GgufFiles:
    """One GGUF file, or the parts of a split one. Those on the hub need not be downloaded."""

    folder: Path
    sizes: dict[str, int]
    """The bytes of each part, by its name in the folder. The first has the metadata."""
    repository: str | None = None
    """If it is set, the folder is a commit in the hub's cache."""

    @classmethod
    def among(
        cls, sizes: Mapping[str, int], name: str, folder: Path, repository: str | None = None
    ) -> "GgufFiles":
        """Return the model that one of a folder's files belongs to."""
        parts = parts_of(name)
        if missing := [part for part in parts if part not in sizes]:
            raise SetupError(
                f"{name} is one of {len(parts)} files, and {missing[0]} is not beside it."
            )
        return cls(folder, {part: sizes[part] for part in parts}, repository)

    @classmethod
    def at(cls, path: Path) -> "GgufFiles":
        """Return the model that a file on this machine belongs to."""
        if not path.is_file():
            raise SetupError(
                f"There is no file {path}. For a file on the hub, write OWNER/REPOSITORY:FILE."
            )
        parts = map(path.with_name, parts_of(path.name))
        sizes = {part.name: part.stat().st_size for part in parts if part.is_file()}
        return cls.among(sizes, path.name, path.parent)

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.sizes]

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @functools.cached_property
    def header(self) -> Header:
        """The first part's header. The other parts are checked too, if they are here."""
        first, *others = self.sizes
        header = self._read(first)
        stated = header.get("split.count", int) or 1
        if stated != len(self.sizes):
            raise SetupError(
                f"{header.file} is one of {stated} files, and its name does not say so. "
                f"Name them as in model-00001-of-{stated:05}.gguf."
            )
        for name in others:
            if (self.folder / name).is_file():
                self._read(name)
        return header

    def fetch(self) -> None:
        """Download the files, if they are on the hub and not yet here."""
        if self.repository and not all(path.is_file() for path in self.paths):
            hub.download(self.repository, self.folder.name, list(map(glob.escape, self.sizes)))

    def _read(self, name: str) -> Header:
        path = self.folder / name
        if self.repository and not path.is_file():
            with hub.streaming(self.repository, self.folder.name, name) as stream:
                return read_header(stream, self.sizes[name], f"{self.repository}:{name}")
        try:
            with path.open("rb") as file:
                return read_header(file, path.stat().st_size, str(path))
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
