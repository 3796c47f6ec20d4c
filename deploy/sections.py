"""The sections of a cluster file: their keys, and what makes them consistent."""

import json
import re
from collections import Counter
from typing import Annotated, Any, Literal, Self, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    create_model,
    model_validator,
)

from corral.errors import quote
from corral.model.gguf.names import default_name, names_gguf
from corral.policy import Policy
from corral.policy.fields import Secret, Section, Text, Texts, listed
from corral.policy.models import HostedEntry, Price, Provider
from corral.policy.people import SignIn, Team, TeamName
from corral.policy.routes import Route, check_routes
from corral.secret_values import SECRET, check_reference
from corral.settings import (
    NO_DATABASE,
    WEIGHTLESS_ENGINES,
    GatewaySettings,
    ProfileSettings,
    ServerSettings,
    WorkerSettings,
    flat_fields,
)

# The only colon after the scheme's, outside an IPv6 address, is that of a port.
_WITHOUT_PASSWORD = re.compile(r"[^:]*://[^:]*?(\[[\da-fA-F:]+\])?(:\d{1,5})?([/?][^:@]*)?")

USABLE_GPU_MEMORY = 0.9
"""The part of a shared GPU that is divided. The rest is for CUDA's own use in each process."""


def _redis_url(value: str) -> str:
    """Accept a Redis URL that has no password. Anything else must be given as `env:NAME`."""
    return (
        check_reference(value)
        if "@" in value
        or "password=" in value
        or not urlsplit(value).scheme.startswith(("redis", "unix"))
        else value
    )


def _database_url(value: str) -> str:
    """Accept a database's URL that has no password. Anything else must be given as `env:NAME`."""
    if value.lower() == NO_DATABASE:
        return NO_DATABASE
    if SECRET.fullmatch(value) or value.startswith("sqlite:///"):
        return value
    if not re.match(r"postgres(ql)?(\+\w+)?://", value):
        raise ValueError("is not postgresql://HOST/NAME, sqlite:///FILE, none or env:NAME")
    return (
        value
        if _WITHOUT_PASSWORD.fullmatch(value) and "password=" not in value
        else check_reference(value)
    )


class _Section(Section):
    def flags(self) -> dict[str, Any]:
        """Return the values that were set and are flags of the role's command."""
        own = type(self).__annotations__
        return {
            name: getattr(self, name) for name in sorted(self.model_fields_set) if name not in own
        }


def _memory(size: int) -> int:
    if size < 10**6:
        raise ValueError(f"is {size} bytes; write a unit, as in 24GB")
    return size


Size = Annotated[ByteSize, AfterValidator(int)]
Memory = Annotated[Size, AfterValidator(_memory)]


def _with_flags(*settings: type, without: tuple[str, ...]) -> Any:
    """Return a section class that takes a role's flags as keys, except those in `without`."""
    fields: dict[str, Any] = {}
    for field in (
        field for kind in settings for field in flat_fields(kind) if field.name not in without
    ):
        kind, flag = get_args(field.type)
        if any(get_origin(each) is Literal for each in (kind, *get_args(kind))):
            kind = Annotated[kind, BeforeValidator(_lowercase)]
        elif get_origin(kind) is list:
            kind = Annotated[kind, BeforeValidator(listed)]
        elif field.name.endswith("_bytes"):
            kind = Size
        fields[field.name] = kind, Field(None, ge=None if field.name == "stop_id" else flag.minimum)
    return create_model("Flags", __base__=_Section, **fields)


def _lowercase(choice: Any) -> Any:
    return choice.strip().lower() if isinstance(choice, str) else choice


Count = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=1, le=65535)]
DatabaseUrl = Annotated[str, AfterValidator(_database_url)]


class Autoscaling(_Section):
    """The range of a model's replicas, and when their number changes."""

    min: Annotated[int, Field(ge=0)] = 1
    """With 0, the model is loaded on demand."""
    max: Count
    target_requests: Annotated[float, Field(gt=0)] = 16
    upscale_seconds: Annotated[float, Field(ge=0)] = 10
    downscale_seconds: Annotated[float, Field(ge=0)] = 120

    def clamp(self, count: int) -> int:
        """Return the number within the range that is nearest to `count`."""
        return min(max(count, self.min), self.max)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"has a min of {self.min}, above its max of {self.max}")
        return self


_OF_HOSTED_MODELS = {"name", "provider", "price", "max_context", "arena"}
_WorkerFlags = _with_flags(WorkerSettings, without=("name", "generation", "engine_arg", "lora"))


class ModelSection(_WorkerFlags):  # type: ignore[misc, valid-type]
    """One entry of `models`: a model, its replicas and resources, and its workers' flags."""

    model: Text = ""
    provider: Provider | None = None
    arena: bool = False
    """Whether the arena may draw a provider's model."""
    name: Texts = []
    lora: dict[Text, Text] = {}
    remote_key: Secret | None = None
    engine_args: dict[str, Any] = {}
    replicas: Count | Autoscaling = 1
    cpus: Annotated[float, Field(ge=0)] = 1
    gpus: Annotated[float, Field(ge=0)] = 0
    accelerator_type: str | None = None
    price: Price | None = None

    @property
    def scaling(self) -> Autoscaling:
        """Its replicas as a range, even if they are one number."""
        replicas = self.replicas
        return Autoscaling(min=replicas, max=replicas) if isinstance(replicas, int) else replicas

    @property
    def all_names(self) -> list[str]:
        """The model's names and its adapters'."""
        return [*self.name, *self.lora]

    @property
    def lora_pairs(self) -> list[str]:
        """Its adapters as values of --lora."""
        return [f"{name}={source}" for name, source in self.lora.items()]

    def worker_flags(self, *, auto_may_be_vllm: bool) -> dict[str, Any]:
        """Return its workers' flags, with those that follow from its resources.

        Its adapters are not among them, so that they change without a restart.
        """
        flags: dict[str, Any] = self.flags()
        engine_args = dict(self.engine_args)
        holds_weights = self.engine not in WEIGHTLESS_ENGINES and not names_gguf(self.model)
        if holds_weights and self.gpus > 1:
            flags["engine"] = "vllm"
            engine_args.setdefault("tensor_parallel_size", int(self.gpus) // self.other_ranks)
        elif holds_weights and 0 < self.gpus < 1:
            share = round(self.gpus * USABLE_GPU_MEMORY, 3)
            engine_args.setdefault("gpu_memory_utilization", share)
        engine = flags.get("engine", "auto")
        may_be_vllm = engine == "vllm" or (engine == "auto" and auto_may_be_vllm)
        if "lora" in self.model_fields_set and holds_weights and may_be_vllm:
            flags["enable_lora"] = True
        flags["engine_arg"] = [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in sorted(engine_args.items())
        ]
        return flags

    @property
    def other_ranks(self) -> int:
        """The pipeline parallel size times the data parallel size, or 0 if one is no integer."""
        sizes = [self.engine_args.get(f"{kind}_parallel_size", 1) for kind in ("pipeline", "data")]
        return int(sizes[0] * sizes[1]) if all(isinstance(size, int) for size in sizes) else 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.provider:
            if others := sorted(self.model_fields_set - _OF_HOSTED_MODELS):
                raise ValueError(
                    f"has a provider, which runs the model, and so takes no {others[0]}"
                )
        elif not self.model:
            raise ValueError("needs model, or a provider")
        elif "arena" in self.model_fields_set:
            raise ValueError("has arena, which is only for a provider's model")
        self.name = self.name or [
            self.provider.model if self.provider else default_name(self.model)
        ]
        if with_comma := [name for name in self.all_names if "," in name]:
            raise ValueError(
                f"has a comma in the name {quote(with_comma[0])}; write several as [one, two]"
            )
        if with_equals := [name for name in self.lora if "=" in name]:
            raise ValueError(f"has an equals sign in the adapter's name {quote(with_equals[0])}")
        if self.engine == "remote" and not self.remote_url:
            raise ValueError("has the engine remote, and needs a remote_url")
        if self.remote_url and self.engine != "remote":
            raise ValueError("has a remote_url, and needs engine: remote")
        if self.remote_key and not self.remote_url:
            raise ValueError("has a remote_key but no remote_url")
        if self.remote_url and self.lora:
            raise ValueError("has adapters, which the remote engine cannot apply")
        if self.lora and names_gguf(self.model):
            raise ValueError("has adapters, which cannot be applied to a GGUF file")
        if self.gpus > 1 and (self.engine == "hf" or not self.gpus.is_integer()):
            raise ValueError(
                f"has {self.gpus:g} gpus; above 1, that must be a whole number, and the engine vllm"
            )
        if self.gpus > 1 and (self.other_ranks < 1 or self.gpus % self.other_ranks):
            raise ValueError("has pipeline and data parallel sizes that do not divide its gpus")
        if any(SECRET.fullmatch(str(value)) for value in self.engine_args.values()):
            raise ValueError(
                "has env: in engine_args, where no secret can go; HF_TOKEN is taken along"
            )
        if self.accelerator_type and not self.gpus:
            raise ValueError("has an accelerator_type but no gpus")
        return self


_GatewayFlags = _with_flags(
    GatewaySettings, ServerSettings, without=("redis", "database", "api_key", "sign_in")
)


class GatewaySection(_GatewayFlags):  # type: ignore[misc, valid-type]
    """The `gateway` section: its port, replicas and flags."""

    port: Port = 8000
    replicas: Count = 1
    api_key: Secret | None = None
    database: DatabaseUrl | None = None
    """It may stand here, as the gateway's other flags do, or at the top beside `redis`."""


class ControllerSection(_Section):
    """The `controller` section. Only `corral serve` uses its address."""

    replicas: Count = 1
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 0


class UiSection(_Section):
    """The `ui` section: where the browser UI listens."""

    host: str = "127.0.0.1"
    port: Port = 7860


def _check_names(models: list[ModelSection]) -> list[ModelSection]:
    """Refuse a name that is used twice, unless it is a further name of two copies of one model."""

    def identity(model: ModelSection) -> list[Any]:
        names = ["model", "quantize", *(each.name for each in flat_fields(ProfileSettings))]
        return [getattr(model, name) for name in names]

    names = Counter(name for model in models for name in model.all_names)
    for name in (name for name, count in names.items() if count > 1):
        sharing = [each for each in models if each.model and each.name[1:].count(name) == 1]
        if len(sharing) < names[name]:
            raise ValueError(
                f"has two models named {name}. For copies of one model to share a name, give each "
                f"its own first, as in name: [one, {name}]"
            )
        if any(identity(each) != identity(sharing[0]) or not each.scaling.min for each in sharing):
            raise ValueError(
                f"has two models named {name}, which is only for copies that always run and have "
                "the same model, revision, quantization, template and stop ids"
            )
    return models


class ClusterFile(_Section):
    """The checked content of a cluster file."""

    version: Annotated[int, Field(ge=1, le=1)] = 1
    controller: ControllerSection = ControllerSection()
    gateway: GatewaySection = GatewaySection()
    ui: bool | UiSection = False
    redis: Annotated[str, AfterValidator(_redis_url)] | None = None
    database: DatabaseUrl | None = None
    max_memory: Memory | None = None
    """Only `corral serve` uses it."""
    standby: bool = True
    """Whether `corral serve` keeps a process ready for the models on demand."""
    models: Annotated[list[ModelSection], Field(min_length=1), AfterValidator(_check_names)]
    sign_in: SignIn = SignIn()
    teams: dict[TeamName, Team] = {}
    routes: dict[Text, Route] = {}

    @property
    def local_models(self) -> list[ModelSection]:
        """The models that Corral has workers for."""
        return [model for model in self.models if not model.provider]

    @property
    def policy(self) -> Policy:
        prices: dict[str, Price] = {}
        hosted: dict[str, HostedEntry] = {}
        for model in self.models:
            if model.price:
                prices |= dict.fromkeys(model.all_names, model.price)
            if model.provider:
                entry = HostedEntry(
                    provider=model.provider, max_context=model.max_context, arena=model.arena
                )
                hosted |= dict.fromkeys(model.name, entry)
        return Policy(
            sign_in=self.sign_in, teams=self.teams, routes=self.routes, prices=prices, hosted=hosted
        )

    def gateway_flags(self) -> dict[str, Any]:
        """Return the gateway's flags. With teams, it lets nobody in until it knows them."""
        flags: dict[str, Any] = self.gateway.flags()
        return flags | ({"sign_in": True} if self.teams else {})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.controller.replicas > 1 and not self.redis:
            raise ValueError("needs redis for its several controllers")
        if self.database and self.gateway.database:
            raise ValueError("has a database both at the top and under gateway")
        self.database = self.database or self.gateway.database
        is_shared = self.redis or (self.database or NO_DATABASE) != NO_DATABASE
        if self.gateway.replicas > 1 and self.gateway.flags().get("keys") and not is_shared:
            raise ValueError(
                "needs redis or a database for its several gateways with keys, or each would "
                "allow a whole quota"
            )
        self._check_people()
        check_routes(self.routes, {name for model in self.models for name in model.all_names})
        return self

    def _check_people(self) -> None:
        if "sign_in" in self.model_fields_set and not self.teams:
            raise ValueError("has sign_in but no teams, so everyone would be refused")
        has_database = self.database != NO_DATABASE and (
            self.database or self.gateway.replicas == 1
        )
        if not has_database and any(team.members for team in self.teams.values()):
            raise ValueError(
                "needs a database for its people's sessions, keys and chats, which all of its "
                "gateways share"
            )
        if any(model.price for model in self.models):
            return
        for name, team in self.teams.items():
            if team.budget or team.each.budget:
                raise ValueError(f"has a budget for the team {name}, but no model has a price")
