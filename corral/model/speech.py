"""Reads the control tokens of a Whisper checkpoint."""

import msgspec

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.tokenizer import Tokenizer
from corral.protocol.profile import SpeechTokens


class _Stated(msgspec.Struct):
    """What generation_config.json says of speech."""

    is_multilingual: bool
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    max_initial_timestamp_index: int | None = None


def read_speech_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> SpeechTokens:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES  # Slow to import.

    def id_of(*spellings: str) -> int:
        for spelling in spellings:
            if spelling in tokenizer.marker_ids:
                return tokenizer.marker_ids[spelling]
        raise SetupError(f"The tokenizer of {checkpoint.model} lacks Whisper's {spellings[0]}.")

    stated = _read_stated(checkpoint)
    languages = {token.strip("<|>"): token_id for token, token_id in stated.lang_to_id.items()}
    return SpeechTokens(
        start=id_of("<|startoftranscript|>"),
        end=id_of("<|endoftext|>"),
        previous=id_of("<|startofprev|>"),
        no_speech=id_of("<|nospeech|>", "<|nocaptions|>"),
        no_timestamps=id_of("<|notimestamps|>"),
        tasks=stated.task_to_id,
        languages=languages,
        language_names={code: LANGUAGES.get(code, code) for code in languages or ["en"]},
        max_first_timestamp=stated.max_initial_timestamp_index,
    )


def _read_stated(checkpoint: Checkpoint) -> _Stated:
    try:
        stated = msgspec.convert(checkpoint.read_json("generation_config.json"), _Stated)
    except msgspec.ValidationError as error:
        raise _outdated(checkpoint, str(error)) from None
    if not stated.is_multilingual:
        return msgspec.structs.replace(stated, lang_to_id={}, task_to_id={})
    if not (stated.lang_to_id and "transcribe" in stated.task_to_id):
        raise _outdated(checkpoint, "it lacks lang_to_id or task_to_id")
    return stated


def _outdated(checkpoint: Checkpoint, problem: str) -> SetupError:
    return SetupError(
        f"generation_config.json of {checkpoint.model} does not describe a Whisper model: "
        f"{problem}. Copy that file from the model that this one was trained from."
    )
