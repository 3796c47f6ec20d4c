"""A model's files, from the Hugging Face hub or a folder."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars

from corral.errors import SetupError, first_line
from corral.model import hub
from corral.model.gguf.files import GgufFiles
from corral.model.gguf.names import choose_file, is_gguf_file, models_among, names_gguf, split_tag
from corral.settings import ProfileSettings

log = logging.getLogger(__name__)

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer.model*")
_OF_A_CHECKPOINT = (".safetensors", ".bin", "tokenizer.json", "tokenizer.model", "vocab.json")
_DEFAULTS = ProfileSettings()


@dataclass(frozen=True)
class Checkpoint:
    """A model's files in a local folder, which may be the hub's cache."""

    model: str
    """The hub id or folder, as the user gave it."""
    folder: Path
    commit: str | None
    """The hub's commit, or None for a folder of the user's."""
    gguf: GgufFiles | None = None
    """The model's files, if it is in that format. The folder's other files then do not count."""

    @classmethod
    def open(cls, model: str, settings: ProfileSettings = _DEFAULTS) -> "Checkpoint":
        """Find the model and fetch all but its weights."""
        if is_gguf_file(model):
            if settings.revision:
                raise SetupError(f"--revision is for a model from the hub, and {model} is a file.")
            files = GgufFiles.at(Path(model).expanduser())
            return cls(model, files.folder, commit=None, gguf=files)
        model, tag = split_tag(model)
        checkpoint = cls._open_folder(model, settings)
        sizes = checkpoint.file_sizes()
        is_checkpoint = any(name.endswith(_OF_A_CHECKPOINT) for name in sizes)
        if not tag and (is_checkpoint or not models_among(sizes)):
            return checkpoint
        name, repository = choose_file(model, sizes, tag), model if checkpoint.commit else None
        return replace(checkpoint, gguf=GgufFiles.among(sizes, name, checkpoint.folder, repository))

    @classmethod
    def _open_folder(cls, model: str, settings: ProfileSettings) -> "Checkpoint":
        if (folder := Path(model).expanduser()).is_dir():
            if settings.revision:
                raise SetupError(
                    f"--revision is for a model from the hub, and {model} is a folder."
                )
            return cls(model, folder, commit=None)
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise SetupError(
                f"{model} is not a folder. Pass a model's folder, a GGUF file or a hub id."
            )
        patterns = [*_SMALL_FILES, *(["*.py"] if settings.trust_remote_code else [])]
        try:
            with disable_progress_bars():
                folder = hub.download(model, settings.revision, patterns)
        except SetupError as error:
            if not (cached := hub.cached_snapshots(model, settings.revision)):
                raise
            # A commit whose download broke off has the fewest files.
            folder = max(cached, key=lambda snapshot: len(list(snapshot.rglob("*"))))
            log.warning("Using the cached commit %s. %s", folder.name[:12], error)
        return cls(model, folder, commit=folder.name)

    def has(self, name: str) -> bool:
        """Return whether a file is on this machine."""
        return not self.gguf and (self.folder / name).is_file()

    def file_sizes(self) -> dict[str, int]:
        """Return the bytes of each file by its name, including files not yet downloaded."""
        if self.commit and (listed := hub.listed_files(self.model, self.commit)):
            return {file.path: file.size for file in listed}
        # Not the whole tree: a training run's folder may hold a data set.
        paths = [*self.folder.glob("*"), *self.folder.glob("*/*")]
        return {
            path.relative_to(self.folder).as_posix(): path.stat().st_size
            for path in paths
            if path.is_file()
        }

    def read_source(self, name: str) -> str:
        """Return the text of one of the model's Python files, or "" if there is no such file."""
        if name not in self.file_sizes():
            return ""
        if self.commit and not self.has(name):
            with disable_progress_bars():
                hub.download(self.model, self.commit, [name])
        return (self.folder / name).read_text("utf-8")

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if there is no such file."""
        content = self._parse(name, default={})
        if not isinstance(content, dict):
            raise SetupError(f"{name} of {self.model} does not hold a JSON object.")
        return content

    def read_list(self, name: str) -> list[dict[str, Any]]:
        """Return the objects that a JSON file lists, or none if there is no such file."""
        content = self._parse(name, default=[])
        if not (isinstance(content, list) and all(isinstance(each, dict) for each in content)):
            raise SetupError(f"{name} of {self.model} does not hold a list of JSON objects.")
        return content

    @contextlib.contextmanager
    def explaining_failures(self, part: str) -> Iterator[None]:
        """Turn an error from loading a part of the checkpoint into a message for the user."""
        try:
            yield
        except SetupError:
            raise
        except Exception as error:  # Models, file formats and devices each fail in their own ways.
            if "trust_remote_code" in str(error):
                raise self.untrusted_code_refusal() from error
            if "pip install kernels" in str(error) and sys.modules.get("kernels", ...) is None:
                raise SetupError(
                    f"{self.model} needs kernels that are code from the hub. "
                    "If you trust that code, pass --trust-remote-code."
                ) from error
            reason = first_line(error)
            raise SetupError(f"Cannot load the {part} of {self.model}: {reason}") from error

    def untrusted_code_refusal(self) -> SetupError:
        """Return the error for a model that needs its own code, which may not be run."""
        return SetupError(
            f"{self.model} needs Python code that comes with it. "
            "If you trust that code, pass --trust-remote-code."
        )

    def _parse(self, name: str, default: object) -> object:
        if self.gguf:
            return default
        try:
            return json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return default
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {name} of {self.model}: {error}.") from error


def is_gguf(model: str, settings: ProfileSettings) -> bool:
    """Return whether a model is in GGUF files. The hub is asked only if its id suggests so."""
    if names_gguf(model):
        return True
    if "gguf" in model.lower() or Path(model).expanduser().is_dir():
        return Checkpoint.open(model, settings).gguf is not None
    return False
