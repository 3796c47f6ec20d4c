"""What a gateway and a worker say to each other: token ids and media, never text."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, msgpack

LINK_PATH = "/link"

SAMPLE_RATE = 16_000
WINDOW_SECONDS = 30

BAN = -1e4
"""The bias that rules a token out. It is finite, so that a constraint can still insist on one."""


class TokenRules(Struct, frozen=True, omit_defaults=True):
    """A checkpoint's rules that depend on the tokens so far, under the names of transformers."""

    sequence_bias: list[tuple[list[int], float]] = []
    """Runs of several tokens. The last gets the bias where the others have just come."""
    begin_suppress_tokens: list[int] = []
    forced_bos_token_id: int | None = None
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0


class Cutoffs(Struct, frozen=True, omit_defaults=True):
    """A checkpoint's ways to cut off unlikely tokens, beside top-k, top-p and min-p."""

    top_h: float = 0.0
    typical_p: float = 1.0
    epsilon: float = 0.0
    eta: float = 0.0


class Sampling(Struct, frozen=True, omit_defaults=True):
    """The parameters by which a sequence's tokens are sampled."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    rules: TokenRules | None = None
    cutoffs: Cutoffs | None = None

    @property
    def is_greedy(self) -> bool:
        """Whether the temperature is 0, or so near it that dividing by it would overflow."""
        return self.temperature < 1e-5


class Adapter(Struct, frozen=True):
    """A LoRA adapter, with all that a worker needs to load it on first use."""

    name: str
    source: str
    """A hub id, or a folder's absolute path."""
    digest: str
    """Of its settings and weights. A worker uses only files that have this digest."""
    commit: str | None = None
    """The hub's commit, or None for a folder."""


class Image(Struct, frozen=True):
    """An image, and the span of the prompt that its tokens take."""

    digest: str
    """The SHA-256 of its file."""
    start: int
    end: int
    placeholder_id: int
    """The token that the model's processor expands to those of the span."""
    data: bytes
    """The encoded file. On a link it is empty if the worker has it; see `SentImages`."""


class Audio(Struct, frozen=True):
    """One window of a recording."""

    samples: bytes
    """Mono, in 16 bits, at `SAMPLE_RATE`, and for no longer than `WINDOW_SECONDS`."""
    language_at: int | None = None
    """The place in the prompt at which the worker puts the language that it detects."""


class Submit(Struct, frozen=True, omit_defaults=True, tag=True):
    """Start one sequence. It gets exactly one output with `finish` set."""

    prompt_ids: list[int]
    max_tokens: int
    """Counts `resume_ids` too. With 0 the prompt is only scored, or embedded."""
    id: int = 0
    """Given by the link that sends it."""
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    resume_ids: list[int] = []
    """What a lost worker had generated. Penalties and seeds treat it as output, not as prompt."""
    logprobs: int | None = None
    """How many alternatives to report beside each token's own log-probability."""
    score_from: int | None = None
    """Report the log-probabilities of the prompt from this position (at least 1) to its end."""
    score_next: list[int] = []
    """With a `max_tokens` of 0: report these ids, each as the next token, after the prompt's."""
    tenant: str = ""
    """Waiting sequences of different tenants take turns."""
    grammar: str | None = None
    """In llguidance's JSON format, already checked."""
    cache_salt: str = ""
    """Only sequences with the same salt share a cached prefix. A gateway adds the adapter's."""
    adapter: Adapter | None = None
    second_segment: int | None = None
    """For a reranker: the position from which tokens have the type 1."""
    prompt_length: int = 0
    """For an embedder or a reranker: the first tokens, which its pooling may leave out."""
    task: str | None = None
    """For an embedder: `query` or `document`, by which it may choose its layers."""
    images: tuple[Image, ...] = ()
    audio: Audio | None = None
    """For a speech model. The answer comes in one piece, so a lost window is simply sent again."""
    is_batch: bool = False
    """It runs only on the capacity that live requests leave."""
    trace_context: dict[str, str] = {}
    """W3C's `traceparent` and `tracestate`, if the request is traced."""


class Cancel(Struct, frozen=True, tag=True):
    """Stop the sequence with this id."""

    id: int


class Logprob(Struct, frozen=True, array_like=True):
    """A token's log-probability and its alternatives, before penalties, bias and temperature."""

    value: float
    alternatives: list[tuple[int, float]]


class Detection(Struct, frozen=True, array_like=True):
    """What a speech model makes of a window before it writes anything."""

    no_speech: float
    """The probability that nobody speaks."""
    language_id: int | None


# A gateway sets `lost` when a link ends. It sends a `paused` sequence again: one whose client fell
# behind, or whose slot a worker gave to another tenant. After `unable`, which says that a
# worker cannot load the adapter, it tries the other workers.
Finish = Literal[
    "stop", "length", "cancelled", "busy", "invalid", "error", "lost", "paused", "unable"
]


class Output(Struct, omit_defaults=True, gc=False):
    """What one step produced for one sequence. A stop id that ends it is last in `token_ids`."""

    id: int
    token_ids: list[int] = []
    # These default to tuples, because an empty list would be made anew for every token.
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()
    """All of them, on the first output."""
    cached_tokens: int = 0
    """On the first output."""
    queue_seconds: float | None = 0.0
    """On the first output: how long it waited at the worker, or None if the engine cannot tell."""
    embedding: bytes = b""
    """float32. A reranker's is its one logit."""
    detection: Detection | None = None
    """On a window's first output."""
    finish: Finish | None = None
    error: str = ""


class Load(Struct, frozen=True, array_like=True):
    """A worker's counts of running and waiting sequences, and of preemptions."""

    running: int = 0
    waiting: int = 0
    preemptions: int = 0


class Step(Struct, frozen=True, array_like=True):
    """One engine step's outputs for one gateway, and the worker's load after it."""

    outputs: list[Output]
    load: Load
    draining: bool = False


encode = msgpack.Encoder().encode
decode_command = msgpack.Decoder(Submit | Cancel).decode
decode_step = msgpack.Decoder(Step).decode
