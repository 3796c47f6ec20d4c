"""All that a gateway must know of a model to turn text into its token ids and back."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from corral.protocol.wire import Sampling

Kind = Literal["generation", "embedding", "rerank", "transcription"]
Side = Literal["left", "right"]

# The context length of a model that states none, as recurrent models do.
UNSTATED_CONTEXT = 8192


class AnswerEnds(Struct, frozen=True, omit_defaults=True):
    """What a checkpoint's generation config says of where an answer ends, beside its stop ids."""

    min_tokens: int = 0
    min_length: int = 0
    """Of the prompt and the answer together."""
    stop_strings: list[str] = []
    keeps_last_place: bool = False
    """Whether the last of `max_tokens` is for an end token, so that the text has one fewer."""


class EncoderSettings(Struct, frozen=True, omit_defaults=True):
    """What sentence-transformers does to the input and the output of an embedder or a reranker."""

    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, Meta(gt=0)] | None = None
    task_lengths: dict[str, int] = {}
    """The most tokens of a `query` and of a `document`, where those have limits of their own."""
    adds_special_tokens: bool = True
    named_special_ids: list[int] = []
    """If a prompt alone ends with one of these, that token is not counted as the prompt's."""
    message_format: Literal["flat", "structured"] | None = None
    """Whether the chat template gets a text as it is or as a part. With None it is not used."""
    template_variables: dict[str, Any] = {}
    restores_suffix: bool = True
    """Whether an input that is cut keeps what the template writes after the text."""
    truncation_side: Side = "right"
    """The side of a text that a cut drops."""


class SpeechTokens(Struct, frozen=True):
    """The control tokens of a Whisper model. All ids above `no_timestamps` are timestamps."""

    start: int
    end: int
    """All ids below it are text."""
    previous: int
    """Opens the text that comes before the recording."""
    no_speech: int
    no_timestamps: int
    tasks: dict[str, int]
    languages: dict[str, int]
    """By their codes. A model for English alone has neither these nor tasks."""
    language_names: dict[str, str]
    max_first_timestamp: int | None
    """In steps from the window's start."""


class Profile(Struct, frozen=True, kw_only=True):
    """A model's tokenizer, templates and defaults, as a worker publishes them for gateways."""

    format: Literal[1] = 1
    revision: str
    """A digest of `sources`. Workers with one revision are interchangeable."""
    sources: dict[str, str]
    """The identity of the weights, of each file that the profile is built from, and overrides."""
    kind: Kind
    lowercase: bool
    """Whether to lowercase input. Only stored profiles ask for it: now the tokenizer does it."""
    tokenizer: str
    """In the JSON format of `tokenizers`, as transformers has set it up."""
    context_length: int | None
    """The checkpoint's own, where it states one. A worker may offer less."""
    chat_template: str | None
    tool_template: str | None
    """A second template for requests with tools, which a few checkpoints have."""
    template_origin: str | None
    template_tokens: dict[str, str]
    """The variables by which templates name special tokens, such as `bos_token`."""
    tool_format: str | None
    """From --tool-format. Without it, the gateway finds the format from the template."""
    stop_ids: dict[int, list[str]]
    """Each id that ends an answer, with the places that say so."""
    stop_strings: list[str]
    """Text that ends a chat turn, for formats whose end of turn is not one token."""
    sampling: Sampling
    """The checkpoint's defaults."""
    response_template: dict[str, Any] | None = None
    """How the checkpoint says that its replies are parsed, in the format of transformers."""
    processor_files: dict[str, str] = {}
    """For a model that can see: the files from which its processor is loaded, by name."""
    image_template: str | None = None
    """The processor's chat template, if it is not the tokenizer's. It is for chats with images."""
    answer_ends: AnswerEnds = AnswerEnds()
    encoder: EncoderSettings = EncoderSettings()
    speech: SpeechTokens | None = None
