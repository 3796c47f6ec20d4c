"""Turns --lora's values into the descriptions by which any worker can load those adapters."""

import logging
import os
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from corral.errors import SetupError, quote
from corral.model import hub
from corral.model.adapter_prompts import check_prompts
from corral.model.checkpoint import Checkpoint
from corral.model.lora import CONFIG_FILE, WEIGHTS_FILE, AdapterError, Lora, read_lora
from corral.model.lora_fit import check_fit, same_name, stated_hub_id
from corral.protocol.profile import Profile
from corral.protocol.wire import Adapter

log = logging.getLogger(__name__)


def describe_adapters(
    pairs: list[str], checkpoint: Checkpoint, profile: Profile
) -> tuple[Adapter, ...]:
    """Describe the adapter of each NAME=SOURCE. Refuse any that this model cannot serve."""
    if pairs and profile.kind != "generation":
        raise SetupError(
            f"--lora is for models that generate text, and {checkpoint.model} does not. "
            "Merge the adapter into it with peft's merge_and_unload, and serve the result."
        )
    adapters = []
    for name, source in parse_pairs(pairs).items():
        adapter, lora, files = open_adapter(name, source)
        try:
            check_fit(lora, checkpoint)
            check_prompts(files, profile)
        except (SetupError, AdapterError) as error:
            raise refusal(name, source, error) from error
        stated = stated_hub_id(lora)
        if stated and not same_name(stated, checkpoint.model):
            log.warning(
                "The adapter %s is for %s. Check that %s is a copy", name, stated, checkpoint.model
            )
        adapters.append(adapter)
    return tuple(adapters)


def parse_pairs(pairs: list[str]) -> dict[str, str]:
    """Return the source of each NAME=SOURCE, by its name."""
    sources = {}
    for pair in pairs:
        name, _, source = (part.strip() for part in pair.partition("="))
        if not (name and source):
            raise SetupError(
                f"--lora {quote(pair)} is not of the form NAME=SOURCE, as in acme=./adapters/acme."
            )
        if name in sources:
            raise SetupError(f"Two adapters have the name {name}. Give each a name of its own.")
        sources[name] = source
    return sources


def open_adapter(name: str, source: str) -> tuple[Adapter, Lora, Checkpoint]:
    """Fetch and read an adapter. Return its description, its content and its files."""
    try:
        files = Checkpoint.open(source)
        if files.gguf:
            raise SetupError("Corral reads PEFT's adapters, and none in a GGUF file.")
        if files.commit:
            _download(source, files.commit)
        lora = read_lora(files.folder)
    except (SetupError, AdapterError) as error:
        raise refusal(name, source, error) from error
    # Links are resolved, so that moving one to another adapter does not change this one.
    place = source if files.commit else str(files.folder.resolve())
    return Adapter(name, place, lora.digest, files.commit), lora, files


def locate_adapter(adapter: Adapter) -> Path:
    """Return the folder of an adapter that was described, perhaps on another machine."""
    if not adapter.commit:
        if not os.access(adapter.source, os.X_OK):
            raise AdapterError(
                "its folder is not on the worker's machine. "
                "Put it at the same path on every machine, or on the hub."
            )
        return Path(adapter.source)
    try:
        return _download(adapter.source, adapter.commit)
    except SetupError as error:
        log.warning("%s", error)
        raise AdapterError(
            "it cannot be downloaded. Check the worker's log, network and HF_TOKEN."
        ) from error


def read_adapter(adapter: Adapter) -> Lora:
    """Read the very adapter that was described, or refuse."""
    lora = read_lora(locate_adapter(adapter))
    if lora.digest != adapter.digest:
        raise AdapterError(
            "its files have changed since it was added. Put the old ones back, or add it again."
        )
    return lora


def refusal(name: str, source: str, error: Exception) -> SetupError:
    """Return the error that ends a command which was given an adapter that it cannot serve."""
    return SetupError(f"Cannot serve the adapter {name} ({source}): {error}")


def _download(source: str, commit: str) -> Path:
    for folder in hub.cached_snapshots(source, commit):
        if (folder / CONFIG_FILE).is_file() and (folder / WEIGHTS_FILE).is_file():
            return folder
    with disable_progress_bars():
        return hub.download(source, commit, [CONFIG_FILE, WEIGHTS_FILE])
