"""A model's files, from the Hugging Face hub or a folder."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from corral.errors import SetupError, first_line

# Best first. A repository often holds the same weights in several of these forms.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer.model*")
_OTHER_RUNTIMES = ("onnx/*", "openvino/*", "coreml/*", "original/*")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files in a local folder, which may be the hub's cache."""

    model: str
    """The hub id or folder, as the user gave it."""
    folder: Path
    commit: str | None
    """The hub's commit, or None for a folder of the user's."""

    @classmethod
    def open(cls, model: str, *, with_code: bool = False) -> "Checkpoint":
        """Find the model and fetch all but its weights."""
        if (folder := Path(model).expanduser()).is_dir():
            return cls(model, folder, commit=None)
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise SetupError(f"{model} is not a folder. Pass a model's folder or its hub id.")
        with disable_progress_bars():
            folder = _download(model, None, [*_SMALL_FILES, *(["*.py"] if with_code else [])])
        return cls(model, folder, commit=folder.name)

    def fetch_weights(self) -> None:
        """Download the weights if the model is from the hub, and refuse one that has none."""
        for pattern in _WEIGHTS:
            if self.commit:
                # Embedding models keep further layers in numbered folders.
                _download(self.model, self.commit, [pattern, f"[0-9]_*/{pattern}"])
            if any(self.folder.glob(pattern)):
                return
        raise SetupError(
            f"{self.model} has no weights ({' or '.join(_WEIGHTS)}). "
            "Corral serves checkpoints in the format of transformers, not GGUF or ONNX."
        )

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if there is no such file."""
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {name} of {self.model}: {error}.") from error
        if not isinstance(content, dict):
            raise SetupError(f"{name} of {self.model} does not hold a JSON object.")
        return content

    def weights_identity(self) -> str:
        """Return the hub commit or, for a folder, a digest of samples of the weights."""
        if self.commit:
            return self.commit
        # Hashing every byte would add minutes to a start. Training changes whole tensors, so
        # a thousand samples across each file tell two checkpoints apart.
        digest = hashlib.sha256()
        patterns = (*_WEIGHTS, "adapter_model.*")
        for path in sorted(path for pattern in patterns for path in self.folder.glob(pattern)):
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 1000, 4096)):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()


def _download(model: str, commit: str | None, patterns: list[str]) -> Path:
    try:
        folder = snapshot_download(
            model, revision=commit, allow_patterns=patterns, ignore_patterns=list(_OTHER_RUNTIMES)
        )
    except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
        raise SetupError(_explain(model, error)) from error
    return Path(folder)


def _explain(model: str, error: Exception) -> str:
    # With nothing in its cache, the hub client wraps the real cause.
    cause = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) else error
    sign_in = "sign in with `hf auth login` or set HF_TOKEN"
    if isinstance(cause, hub_errors.GatedRepoError):
        return (
            f"{model} is gated. Ask for access at https://huggingface.co/{model}, then {sign_in}."
        )
    refused = isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.is_client_error
    if refused or isinstance(cause, hub_errors.HFValidationError):
        return (
            f"{model} is neither a folder nor a model that the Hugging Face hub offers you. "
            f"Check the spelling (owner/name); for a private model, {sign_in}."
        )
    return (
        f"Cannot download {model}: {first_line(cause or error)} "
        "Check the network and the disk, or pass a folder that holds the model."
    )
