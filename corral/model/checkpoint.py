"""A model's files, from the Hugging Face hub or a folder."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars

from corral.errors import SetupError
from corral.model import hub
from corral.settings import ProfileSettings

log = logging.getLogger(__name__)

# Best first. A repository often holds the same weights in several of these forms.
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer.model*")
_DEFAULTS = ProfileSettings()


def weight_patterns(form: str) -> list[str]:
    """Return the patterns of one form's files. Embedding models keep some in numbered folders."""
    return [form, f"[0-9]_*/{form}"]


@dataclass(frozen=True)
class Checkpoint:
    """A model's files in a local folder, which may be the hub's cache."""

    model: str
    """The hub id or folder, as the user gave it."""
    folder: Path
    commit: str | None
    """The hub's commit, or None for a folder of the user's."""

    @classmethod
    def open(cls, model: str, settings: ProfileSettings = _DEFAULTS) -> "Checkpoint":
        """Find the model and fetch all but its weights."""
        if (folder := Path(model).expanduser()).is_dir():
            if settings.revision:
                raise SetupError(
                    f"--revision is for a model from the hub, and {model} is a folder."
                )
            return cls(model, folder, commit=None)
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise SetupError(f"{model} is not a folder. Pass a model's folder or its hub id.")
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

    def fetch_weights(self) -> None:
        """Download the weights if the model is from the hub, and refuse one that has none."""
        for form in WEIGHTS:
            if self.commit:
                hub.download(self.model, self.commit, weight_patterns(form))
            if any(self.folder.glob(form)):
                return
        raise SetupError(
            f"{self.model} has no weights ({' or '.join(WEIGHTS)}). "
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
