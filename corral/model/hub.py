"""Downloads from the Hugging Face hub, and does without it for a model that is cached."""

import contextlib
import io
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

from huggingface_hub import (
    RepoFile,
    constants,
    get_cached_repo_tree,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
    snapshot_download,
)
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from corral.errors import SetupError, first_line

_OTHER_RUNTIMES = ("onnx/*", "openvino/*", "coreml/*", "original/*")
_SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"


def download(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Fetch the files that match the patterns, and return the folder of their commit."""
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=list(_OTHER_RUNTIMES)
        )
    except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
        raise SetupError(_explain(model, revision, error)) from error
    return Path(folder)


@contextlib.contextmanager
def streaming(model: str, commit: str, name: str) -> Iterator[IO[bytes]]:
    """Open a file on the hub, and download no more of it than is read."""
    url = hf_hub_url(model, name, revision=commit)
    try:
        with get_session().stream(
            "GET", url, headers=build_hf_headers(), timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            hf_raise_for_status(response)
            yield io.BufferedReader(_Chunks(response.iter_bytes()))
    except SetupError:
        raise
    except Exception as error:  # The hub's client lets those of its HTTP library through.
        raise SetupError(_explain(model, None, error)) from error


class _Chunks(io.RawIOBase):
    """A file whose bytes come from an iterator."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size] = rest[:size]
        self._rest = rest[size:]
        return size


def cached_snapshots(model: str, revision: str | None) -> list[Path]:
    """Return the cache's folders that `revision` stands for or has stood for, the newest first.

    The hub's client moves a branch to a new commit before it downloads that commit's files. So
    for the default branch, a commit that no branch points at any more counts too.
    """
    # `scan_cache_dir` leaves out a repository whose branch points at a commit that it lacks.
    repo = Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
    refs = {
        path.relative_to(repo / "refs").as_posix(): path.read_text()
        for path in (repo / "refs").rglob("*")
        if path.is_file()
    }
    current = refs.get(revision or "main", revision)
    folders = [
        folder
        for folder in (repo / "snapshots").glob("*")
        if folder.name == current or not (revision or folder.name in refs.values())
    ]
    return sorted(folders, key=lambda each: (each.name != current, -each.stat().st_mtime))


def listed_files(model: str, commit: str) -> list[RepoFile]:
    """Return the files of a commit, or none if its listing is not in the cache."""
    try:
        return get_cached_repo_tree(model, revision=commit)
    except hub_errors.CachedRepoTreeNotFoundError:
        return []


def _explain(model: str, revision: str | None, error: Exception) -> str:
    # With nothing in its cache, the hub client wraps the real cause.
    cause = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, hub_errors.HfHubHTTPError) else None
    if isinstance(cause, hub_errors.GatedRepoError):
        return (
            f"{model} is gated. Ask for access at https://huggingface.co/{model}, then {_SIGN_IN}."
        )
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return f"{model} has no branch, tag or commit {revision or 'main'}. Check --revision."
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            f"Cannot download {model}: the Hugging Face hub is limiting requests (429). "
            f"Try again in a few minutes, or for a higher limit, {_SIGN_IN}."
        )
    unknown = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
    if unknown or isinstance(cause, hub_errors.HFValidationError):
        return (
            f"{model} is neither a folder nor a model that the Hugging Face hub offers you. "
            f"Check the spelling (owner/name){' and --revision' if revision else ''}; "
            f"for a private model, {_SIGN_IN}."
        )
    return (
        f"Cannot download {model}: {first_line(cause or error)} "
        "Check the network and the disk, or pass a folder that holds the model."
    )
