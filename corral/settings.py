"""The settings of workers and gateways. Each field is a flag and an environment variable."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Annotated, Any, Literal, TypeVar

from corral.errors import InvalidRequest
from corral.model.gguf.names import default_name

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

REMOTE_KEY_VARIABLE = "CORRAL_REMOTE_KEY"
"""Holds the key of the remote engine's server. It has no flag, because `ps` shows flags."""

NO_DATABASE = "none"
"""The value of --database with which a gateway stores nothing on disk."""

WEIGHTLESS_ENGINES = ("synthetic", "remote")
"""The engines that load no weights, and so need neither torch nor a device."""

FREE_BYTES = 2**16
"""A request up to this size is outside --max-buffered-bytes, so big ones never keep it out."""

NO_KEYS_REMEDY = (
    "Give the gateway --keys FILE or --api-key KEY. If everyone who can reach it may use it and "
    "read what it stores, pass --no-auth. In a cluster file, these are keys, api_key and no_auth "
    "under gateway, and people can sign in if it has sign_in and teams."
)

Settings = TypeVar("Settings")
Routing = Literal["prefix", "least-loaded", "round-robin"]


@dataclass(frozen=True)
class Flag:
    """Describes the command-line flag of a setting."""

    help: str
    aliases: tuple[str, ...] = ()
    minimum: int | None = None


DrainSeconds = Annotated[
    float, Flag("How long running answers may go on after SIGTERM.", minimum=0)
]


RedisUrl = Annotated[str | None, Flag("The URL of a Redis in which to share state.")]


@dataclass(frozen=True)
class ServerSettings:
    """How a role listens and logs."""

    host: Annotated[str, Flag("The address to listen on.")] = "127.0.0.1"
    tls_cert: Annotated[str | None, Flag("A PEM certificate chain, to serve HTTPS.")] = None
    tls_key: Annotated[str | None, Flag("Its private key, if that is in another file.")] = None
    header_timeout: Annotated[
        float, Flag("Seconds in which a client must send a request's headers.", minimum=1)
    ] = 10
    send_timeout: Annotated[
        float, Flag("Seconds for which a client may read nothing of a waiting reply.", minimum=1)
    ] = 600
    log_format: Annotated[Literal["text", "json"], Flag("json writes one object a line.")] = "text"


@dataclass(frozen=True)
class AccessSettings:
    """Who may reach a gateway that has no keys, or its UI."""

    no_auth: Annotated[bool, Flag("Without keys, serve everyone who can reach --host.")] = False
    allowed_host: Annotated[
        list[str], Flag("Without keys, a further name under which it answers. May repeat.")
    ] = field(default_factory=list)


@dataclass(frozen=True)
class ControllerSettings:
    """Where the controller keeps its state."""

    redis: RedisUrl = None


@dataclass(frozen=True)
class ProfileSettings:
    """The settings that change a model's profile, and so its revision."""

    revision: Annotated[str | None, Flag("A branch, tag or commit on the hub. Default: main.")] = (
        None
    )
    chat_template: Annotated[
        str | None, Flag("A built-in template's name, or a Jinja file, in place of the model's.")
    ] = None
    tool_format: Annotated[
        Literal["hermes", "llama-3", "mistral"] | None,
        Flag("How the model writes tool calls. Default: as its template does."),
    ] = None
    stop_id: Annotated[
        list[int], Flag("One more token id that ends an answer. May repeat.", minimum=0)
    ] = field(default_factory=list)
    trust_remote_code: Annotated[bool, Flag("Run Python code that comes with the model.")] = False


@dataclass(frozen=True)
class EngineSettings:
    """Which engine runs a model, and how."""

    engine: Annotated[
        Literal["auto", "hf", "vllm", "remote", "synthetic"],
        Flag("auto is vllm if it is installed and has a GPU, else hf. For GGUF it is llama.cpp."),
    ] = "auto"
    remote_url: Annotated[
        str | None, Flag("For the remote engine: the root of a vLLM or llama.cpp server.")
    ] = None
    device: Annotated[str, Flag("auto, cpu, mps, cuda or cuda:N.")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"],
        Flag("auto is float32 on a CPU and 16 bits on a GPU."),
    ] = "auto"
    quantize: Annotated[
        Literal["int8"] | None,
        Flag("For the hf engine on a CPU: quicker, but no longer exact."),
    ] = None
    threads: Annotated[int | None, Flag("CPU threads for the model.", minimum=1)] = None
    max_context: Annotated[
        int | None, Flag("Tokens of prompt and answer together. Default: the model's.", minimum=2)
    ] = None
    token_interval: Annotated[
        float | None, Flag("Seconds between the synthetic engine's tokens.", minimum=0)
    ] = None
    engine_arg: Annotated[list[str], Flag("KEY=VALUE for the engine. May repeat.")] = field(
        default_factory=list
    )


@dataclass(frozen=True)
class AdapterSettings:
    """The LoRA adapters of a model, and a worker's room for them."""

    lora: Annotated[
        list[str], Flag("NAME=SOURCE: serve an adapter's folder or hub id as NAME. May repeat.")
    ] = field(default_factory=list)
    enable_lora: Annotated[
        bool, Flag("Make vLLM ready for adapters that come later. --lora does so too.")
    ] = False
    max_lora_bytes: Annotated[
        int, Flag("Memory for loaded adapters. The longest unused one goes first.", minimum=1)
    ] = 2**31


@dataclass(frozen=True)
class WorkerSettings:
    """All the settings of a worker, including those of its profile, engine and adapters."""

    name: Annotated[
        list[str],
        Flag("The name that clients ask for. May repeat. Default: MODEL.", ("--model-names",)),
    ] = field(default_factory=list)
    generation: Annotated[
        int, Flag("A higher one takes a name over from another revision.", minimum=0)
    ] = 0
    max_waiting: Annotated[
        int, Flag("Sequences that may queue at a worker before it answers busy.", minimum=1)
    ] = 256
    min_batch_sequences: Annotated[
        int, Flag("Jobs' sequences that may run beside any live request.", minimum=1)
    ] = 1
    drain_seconds: DrainSeconds = 30
    profile: ProfileSettings = field(default_factory=ProfileSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    adapters: AdapterSettings = field(default_factory=AdapterSettings)

    def names_of(self, model: str) -> list[str]:
        """Return the names to serve a model under. FastChat's --model-names lists with commas."""
        names = [name.strip() for listed in self.name for name in listed.split(",")]
        return [name for name in names if name] or [default_name(model)]


@dataclass(frozen=True)
class Limits:
    """The bounds that a gateway puts on one request."""

    max_body_bytes: Annotated[int, Flag("Size of a request body.", minimum=1)] = 32 * 2**20
    max_nesting: Annotated[int, Flag("Depth of a request's JSON.", minimum=1)] = 128
    max_values: Annotated[int, Flag("Objects and lists in a request.", minimum=1)] = 200_000
    max_items: Annotated[int, Flag("Items in all of a request's lists.", minimum=1)] = 2**21
    max_fields: Annotated[int, Flag("Fields in all of a request's objects.", minimum=1)] = 2**19
    max_inputs: Annotated[int, Flag("Messages or inputs in a request.", minimum=1)] = 10_000
    max_images: Annotated[int, Flag("Images in a conversation.", minimum=0)] = 500
    max_image_pixels: Annotated[int, Flag("Width times height of an image.", minimum=1)] = 2**27
    max_documents: Annotated[int, Flag("Documents in a conversation.", minimum=0)] = 100
    max_document_bytes: Annotated[int, Flag("Size of a document's file.", minimum=1)] = 2**26
    max_document_pages: Annotated[int, Flag("Pages of a PDF.", minimum=1)] = 2000
    max_document_seconds: Annotated[float, Flag("CPU time to read a document.", minimum=0)] = 60
    max_audio_seconds: Annotated[int, Flag("Length of a recording.", minimum=1)] = 8 * 3600
    max_n: Annotated[int, Flag("Answers to one prompt.", minimum=1)] = 128
    max_top_logprobs: Annotated[int, Flag("Alternatives for one token.", minimum=0)] = 20
    max_reply_tokens: Annotated[
        int, Flag("Tokens in a reply: echoed, or generated without streaming.", minimum=1)
    ] = 2**24
    max_reply_logprobs: Annotated[
        int, Flag("Log-probabilities of those tokens, with their alternatives.", minimum=1)
    ] = 2**21
    max_stop_strings: Annotated[int, Flag("Stop strings, or ids, in a request.", minimum=0)] = 64
    max_constraint_options: Annotated[int, Flag("Options in a choice.", minimum=1)] = 10_000
    max_choose_options: Annotated[int, Flag("Options in /v1/choose.", minimum=1)] = 1000
    max_grammar_bytes: Annotated[int, Flag("Size of a schema or grammar.", minimum=1)] = 2**20
    max_grammar_seconds: Annotated[
        float, Flag("CPU time to compile one, or to check a value against it.", minimum=0)
    ] = 5
    max_schema_retries: Annotated[
        int, Flag("Times that an answer which breaks its schema is generated again.", minimum=0)
    ] = 3
    max_template_seconds: Annotated[float, Flag("Time to render one prompt.", minimum=0)] = 5
    max_template_chars: Annotated[int, Flag("Length of a rendered prompt.", minimum=1)] = 2**26

    def check(self, limit: str, param: str, amount: int, unit: str = "") -> None:
        """Refuse an `amount` above the field named `limit`."""
        allowed = getattr(self, limit)
        if amount > allowed:
            size = f"has {amount} {unit}" if unit else f"is {amount}"
            raise InvalidRequest(
                f"{param} {size}; the limit is {allowed} ({flag_name(limit)}).", param=param
            )


@dataclass(frozen=True)
class ImageSettings:
    """From where a gateway fetches the images that requests give by URL."""

    image_host: Annotated[
        list[str],
        Flag("HOST or HOST:PORT from which images and documents are fetched. May repeat."),
    ] = field(default_factory=list)
    image_timeout: Annotated[float, Flag("Seconds to fetch one image.", minimum=0)] = 10


@dataclass(frozen=True)
class StorageSettings:
    """A gateway's database, and the bounds on the files and jobs in it."""

    database: Annotated[
        str | None,
        Flag("postgresql://..., sqlite:///FILE or none. Default: SQLite in your data folder."),
    ] = field(default=None, repr=False)
    max_file_bytes: Annotated[int, Flag("Size of an uploaded file.", minimum=1)] = 2**30
    max_storage_bytes: Annotated[
        int, Flag("Room for each key's files, batches and background responses.", minimum=0)
    ] = 10 * 2**30
    file_seconds: Annotated[int, Flag("How long files and batches are kept.", minimum=1)] = (
        30 * 86400
    )
    max_batch_lines: Annotated[int, Flag("Requests in a batch.", minimum=1)] = 1_000_000
    batch_concurrency: Annotated[
        int, Flag("Lines of one batch that are sent at once, for each worker.", minimum=1)
    ] = 32
    max_jobs: Annotated[
        int, Flag("Unfinished batches and background responses of one key.", minimum=1)
    ] = 10_000
    job_seconds: Annotated[
        int, Flag("Time in which a batch or a background response must end.", minimum=1)
    ] = 86400
    lease_seconds: Annotated[
        float, Flag("Seconds after which a dead gateway's jobs are taken over.", minimum=1)
    ] = 10
    max_chats: Annotated[int, Flag("Stored chats of one person.", minimum=0)] = 10_000
    max_chat_bytes: Annotated[
        int, Flag("Room for each person's chats and their attachments.", minimum=0)
    ] = 2**30

    @property
    def has_database(self) -> bool:
        return (self.database or "").lower() != NO_DATABASE


@dataclass(frozen=True)
class GatewaySettings:
    """All the settings of a gateway, including its limits."""

    api_key: Annotated[
        list[str], Flag("A key that clients must send, or env:NAME. May repeat.")
    ] = field(default_factory=list, repr=False)
    keys: Annotated[str | None, Flag("A file of keys with their models and quotas.")] = None
    sign_in: Annotated[
        bool, Flag("Serve the teams of the controller's cluster file, and no stranger.")
    ] = False
    max_keys: Annotated[int, Flag("Keys that one person may make.", minimum=0)] = 100
    redis: RedisUrl = None
    routing: Annotated[Routing, Flag("prefix prefers the worker that has the prompt cached.")] = (
        "prefix"
    )
    share_cache: Annotated[
        bool, Flag("Let all keys share the prefix cache, and so learn of each other's prompts.")
    ] = False
    quota_wait: Annotated[
        float, Flag("Seconds to wait for tokens that a key's running requests reserve.", minimum=0)
    ] = 30
    keep_alive_seconds: Annotated[
        float, Flag("The longest that a stream stays silent. 0 sends no keep-alives.", minimum=0)
    ] = 10
    body_timeout: Annotated[
        float, Flag("Seconds for which a request's body may stall.", minimum=1)
    ] = 30
    max_buffered_bytes: Annotated[
        int,
        Flag(
            "Size of all big requests in flight. A key may use half, and jobs a quarter.", minimum=1
        ),
    ] = 256 * 2**20
    cors_origin: Annotated[
        list[str], Flag("An origin whose pages may call the gateway, or *. May repeat.")
    ] = field(default_factory=list)
    worker_wait: Annotated[
        float,
        Flag("Seconds that an answer waits for a new worker after losing its own.", minimum=0),
    ] = 30
    load_wait: Annotated[
        float, Flag("Seconds that a request waits for a model to load on demand.", minimum=0)
    ] = 1800
    max_resumes: Annotated[
        int, Flag("Lost workers that one answer survives. It may be what kills them.", minimum=0)
    ] = 2
    store_bytes: Annotated[
        int, Flag("Room for each key's stored responses. 0 stores none.", minimum=0)
    ] = 64 * 2**20
    store_seconds: Annotated[int, Flag("How long a response is stored.", minimum=1)] = 7 * 86400
    drain_seconds: DrainSeconds = 30
    access: AccessSettings = field(default_factory=AccessSettings)
    storage: StorageSettings = field(default_factory=StorageSettings)
    images: ImageSettings = field(default_factory=ImageSettings)
    limits: Limits = field(default_factory=Limits)


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def json_or_text(text: str) -> Any:
    """Return the value that a text spells in JSON, or else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def flat_fields(kind: Any) -> Iterator[Field[Any]]:
    """Yield the fields of a settings class, with nested settings classes flattened."""
    for each in fields(kind):
        yield from flat_fields(each.type) if is_dataclass(each.type) else [each]


def flat_values(settings: Any) -> dict[str, Any]:
    """Return the settings that differ from their defaults, with nested ones flattened."""
    values: dict[str, Any] = {}
    for each in fields(settings):
        value = getattr(settings, each.name)
        if is_dataclass(value):
            values |= flat_values(value)
        elif value != each.default:
            values[each.name] = value
    return values


def from_flat(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Build a settings class, and its nested ones, from those flat values that belong to it."""
    given = {
        each.name: from_flat(each.type, values) if is_dataclass(each.type) else values[each.name]  # type: ignore[arg-type]
        for each in fields(kind)  # type: ignore[arg-type]
        if is_dataclass(each.type) or each.name in values
    }
    return kind(**given)


def as_flags(values: Mapping[str, Any]) -> Iterator[str]:
    """Yield the values as command-line flags, for the commands that Corral starts."""
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not False:
                yield flag_name(name) if item is True else f"{flag_name(name)}={item}"
