"""Turns settings classes into command-line flags, and checks the flags that commands share."""

import dataclasses
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any, get_args, get_origin
from urllib.parse import urlsplit

import typer
from typer.core import TyperCommand

from corral import vllm_flags
from corral.cli.terminal import set_up_logging
from corral.errors import SetupError
from corral.secret_values import CLIENT_KEY_VARIABLE
from corral.settings import flag_name, from_flat

Port = Annotated[
    int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")
]
GatewayUrl = Annotated[str, typer.Option(help="The gateway's root.")]
ApiKey = Annotated[str | None, typer.Option(help="The key, if the gateway asks for one.")]
DEFAULT_URL = "http://127.0.0.1:8000"


class _Command(TyperCommand):
    """A command that knows what to advise about vLLM's flags, and how a gateway reads its keys."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any(parameter.name == "engine_arg" for parameter in self.params):
            for argument in itertools.takewhile(lambda each: each != "--", args):
                _refuse_vllm_flag(argument.partition("=")[0])
            args = list(_in_our_spelling(args))
        rest = super().parse_args(ctx, args)
        if "quota_wait" in ctx.params:  # The command starts a gateway.
            _read_key_variables(ctx)
        return rest


def _read_key_variables(ctx: Any) -> None:
    """Read the keys' variables as they are. Typer splits one at spaces, and drops an empty one."""
    values = {"api_key": [f"env:{CLIENT_KEY_VARIABLE}"], "keys": os.environ.get("CORRAL_KEYS")}
    for name, value in values.items():
        source = ctx.get_parameter_source(name)
        if source.name != "COMMANDLINE" and f"CORRAL_{name.upper()}" in os.environ:
            ctx.params[name] = value
            ctx.set_parameter_source(name, type(source).ENVIRONMENT)


def _in_our_spelling(args: list[str]) -> Iterator[str]:
    """Repeat a flag for each value in its row, and translate vLLM's names of dtypes."""
    # Otherwise the row's last value may be the model.
    model_is_first = bool(args) and (args[0] == "--model" or not args[0].startswith("-"))
    flag, values = "", 0
    for argument in args:
        if argument.startswith("-"):
            flag, values = argument, 0
        else:
            values += 1
            if values > 1 and model_is_first and flag in vllm_flags.WITH_SEVERAL_VALUES:
                yield flag
        name, equals, value = argument.rpartition("=")
        is_dtype = name == "--dtype" or (flag, values) == ("--dtype", 1)
        yield name + equals + vllm_flags.DTYPES.get(value, value) if is_dtype else argument


def _refuse_vllm_flag(flag: str) -> None:
    short = {"-tp": "tensor_parallel_size", "-pp": "pipeline_parallel_size", "-q": "quantization"}
    name = flag[2:].replace("-", "_") if flag.startswith("--") else short.get(flag, "")
    if name in vllm_flags.ENGINE_ARGS:
        raise SetupError(f"{flag} is the engine's. Pass it as: --engine-arg {name}=VALUE")
    if advice := vllm_flags.OTHERWISE.get(name):
        raise SetupError(f"{flag} is vLLM's. {advice}")


def register(app: typer.Typer, *commands: Callable[..., None], hidden: bool = False) -> None:
    """Add commands to the app. Each flag can also be set by a `CORRAL_` variable."""
    for command in commands:
        settings = {"auto_envvar_prefix": "CORRAL"}
        app.command(cls=_Command, context_settings=settings, hidden=hidden)(_flattened(command))


def parse_url(text: str, flag: str) -> str:
    """Return a flag's value as an HTTP URL with no trailing slash, or refuse it."""
    url = (text if "://" in text else f"http://{text}").strip().rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SetupError(f"{flag} {text} is not an address such as http://127.0.0.1:8000.")
    return url


def gateway_root(url: str) -> str:
    """Return the root of the gateway at --url, which may be given with the /v1 of its API."""
    return parse_url(url, "--url").removesuffix("/v1")


def check_key(key: str | None) -> str | None:
    """Return the API key, or refuse it if it is not printable ASCII."""
    if key and not (key.isascii() and key.isprintable()):
        raise SetupError("--api-key holds characters that no key has. Copy it again.")
    return key


def _flattened(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that each field of a settings parameter becomes a flag."""
    kinds = {name: p.annotation for name, p in inspect.signature(command).parameters.items()}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            parameters += _flags(parameter.annotation)
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        set_up_logging(as_json=values.get("log_format") == "json")
        command(
            **{
                name: from_flat(kind, values) if dataclasses.is_dataclass(kind) else values[name]  # type: ignore[arg-type]
                for name, kind in kinds.items()
            }
        )

    unique = {parameter.name: parameter for parameter in parameters}  # Roles share some flags.
    run.__signature__ = inspect.Signature(list(unique.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flags(settings: Any) -> Iterator[inspect.Parameter]:
    for field in dataclasses.fields(settings):
        if dataclasses.is_dataclass(field.type):
            yield from _flags(field.type)
            continue
        kind, flag = get_args(field.type)
        vllm_names = [theirs for theirs, ours in vllm_flags.RENAMED.items() if ours == field.name]
        option = typer.Option(
            flag_name(field.name),
            *flag.aliases,
            *map(flag_name, vllm_names),
            case_sensitive=False,
            help=flag.help,
            min=flag.minimum,
            rich_help_panel=settings.__name__.removesuffix("Settings"),
        )
        yield inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=[] if get_origin(kind) is list else field.default,
            annotation=Annotated[kind, option],
        )
