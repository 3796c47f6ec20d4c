"""Reads the file that describes a fleet, and checks all of it before anything is started."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import (
    BaseModel,
    ValidationError,
)

from corral import vllm_flags
from corral.deploy.sections import (
    Autoscaling,
    ClusterFile,
    ControllerSection,
    GatewaySection,
    ModelSection,
    UiSection,
)
from corral.errors import CorralError, SetupError, quote
from corral.model.named_templates import FORMATS
from corral.records.decoding import decode
from corral.validation import Fault, Location, main_fault


class _Loader(yaml.SafeLoader):
    """Reads names as they are spelt. To YAML, 1.10 is 1.1, 0123 is 83 and 2024-08-06 is a date."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value:
            if key.value in ("model", "name", "revision", "lora"):
                _read_as_text(value)
        return super().construct_mapping(node, deep)


# No setting is a date, and an engine argument that looks like one is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _read_as_text(node: yaml.Node) -> None:
    """Mark a scalar, or the scalars of a list or mapping, as text unless they are empty."""
    if isinstance(node, yaml.MappingNode):
        nodes = [each for pair in node.value for each in pair]
    else:
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for each in nodes:
        if isinstance(each, yaml.ScalarNode) and not each.tag.endswith((":null", ":merge")):
            each.tag = yaml.resolver.BaseResolver.DEFAULT_SCALAR_TAG


def read_cluster_file(path: Path) -> ClusterFile:
    """Read and check a cluster file. An error names the line that is wrong."""
    try:
        text = decode(path.read_bytes())
        root, data = yaml.compose(text, yaml.SafeLoader), yaml.load(text, _Loader)
        lines = dict(_lines(root, ())) if root else {}
        cluster = ClusterFile.model_validate(data or {})
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise SetupError(f"{path}, {_explain_syntax(error, text)}") from error
    except RecursionError as error:
        raise SetupError(f"{path} refers to itself.") from error
    except CorralError as error:
        raise SetupError(f"{path}, {error}") from error
    except ValidationError as error:
        fault = main_fault(data, error.errors(), mapping="a mapping")
        raise SetupError(f"{path}, {_explain(fault, lines)}") from None
    _resolve_paths(cluster, path.parent)
    return cluster


def _lines(node: yaml.Node, place: Location) -> Iterator[tuple[Location, int]]:
    """Yield the line of every key and item, and refuse a key that is given twice."""
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    seen = set()
    for key, start, value in children:
        if key in seen:
            raise CorralError(f"line {start.start_mark.line + 1}: {key} is given twice.")
        seen.add(key)
        yield (*place, key), start.start_mark.line + 1
        yield from _lines(value, (*place, key))


def _explain_syntax(error: yaml.YAMLError, text: str) -> str:
    """Return what is wrong with the YAML. A no-break space is named, since nobody can see one."""
    line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
    problem = getattr(error, "problem", "a stray character")
    unseen = [n for n, each in enumerate(text.splitlines()[:line], 1) if "\N{NBSP}" in each]
    hint = f" Line {unseen[-1]} has a no-break space; type a plain one." if unseen else ""
    return f"line {line}: not valid YAML: {problem}.{hint}"


def _explain(fault: Fault, lines: dict[Location, int]) -> str:
    """Return the fault as a sentence that starts with its line."""
    location = fault.location[:-1] if fault.kind == "missing" else fault.location
    where = f"line {lines.get(location, 1)}"
    key = next((k for k in reversed(location) if isinstance(k, str)), "the file")
    match fault.kind:
        case "unknown":
            owner = next((k for k in reversed(location[:-1]) if isinstance(k, str)), "")
            known = list(_SECTIONS.get(owner, ClusterFile).model_fields)
            return f"{where}: {quote(key)} is not a known key. {_advice(key, known)}"
        case "missing":
            return f"{where}: {key} needs {fault.location[-1]}."
        case "inconsistent":
            return f"{where}: {key} {fault.problems[0]}."
    is_secret = key in ("api_key", "remote_key", "redis", "database") or "://" in str(fault.value)
    value = "" if is_secret else f"; it is {quote(fault.value)}"
    hint = " To load on demand, write {min: 0, max: 1}." * ((key, fault.value) == ("replicas", 0))
    return f"{where}: {key} should {fault.problems[0]}{value}.{hint}"


def _advice(key: str, known: list[str]) -> str:
    """Return what to write instead of an unknown key, which may be one of vLLM's flags."""
    key = key.lower().lstrip("-").replace("-", "_")
    if key in vllm_flags.ENGINE_ARGS:
        return f"Write it in a model's engine_args, as engine_args: {{{key}: VALUE}}."
    if key in vllm_flags.OTHERWISE:
        return vllm_flags.OTHERWISE[key]
    key = vllm_flags.RENAMED.get(key, key)
    homes = [name for name, section in _SECTIONS.items() if key in section.model_fields]
    if homes and key not in known:
        return f"Did you mean {key} under {homes[0]}?"
    similar = difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {similar[0]}?" if similar else f"Known here: {', '.join(known)}."


_SECTIONS: dict[str, type[BaseModel]] = {
    "models": ModelSection,
    "replicas": Autoscaling,
    "gateway": GatewaySection,
    "controller": ControllerSection,
    "ui": UiSection,
}


def _resolve_paths(cluster: ClusterFile, folder: Path) -> None:
    """Make paths that are relative to the file absolute. Replicas open them on their own nodes."""

    def resolved(value: str) -> str:
        try:
            return str((folder / Path(value).expanduser()).absolute())
        except RuntimeError:
            raise SetupError(
                f"The path {value} names no user's home. Write ~/ for yours."
            ) from None

    def resolved_if_folder(source: str) -> str:
        is_folder = source.startswith((".", "~")) or (folder / source).is_dir()
        return resolved(source) if is_folder else source

    for name in {"keys", "tls_cert", "tls_key"} & cluster.gateway.model_fields_set:
        setattr(cluster.gateway, name, resolved(getattr(cluster.gateway, name)))
    if cluster.database and cluster.database.startswith(sqlite := "sqlite:///"):
        cluster.database = sqlite + resolved(cluster.database.removeprefix(sqlite))
    for model in cluster.models:
        if model.chat_template and model.chat_template not in FORMATS:
            model.chat_template = resolved(model.chat_template)
        model.model = resolved_if_folder(model.model)
        for name, source in model.lora.items():
            model.lora[name] = resolved_if_folder(source)
