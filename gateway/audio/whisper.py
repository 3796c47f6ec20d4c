"""Whisper's format: the ids that ask for a window's text, and the segments in its answer."""

import itertools
import statistics
import zlib
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from corral.errors import InvalidRequest, quote
from corral.gateway.audio.messages import Window
from corral.gateway.prompt.model import Model
from corral.protocol.wire import SAMPLE_RATE, Audio, Output, Submit

Task = Literal["transcribe", "translate"]

SAMPLES_PER_TOKEN = 320
"""The encoder has a position for this many, and timestamps go in the same steps."""

_SAMPLES_PER_SEEK = 160
# The thresholds of Whisper's own decoder.
_NO_SPEECH = 0.6
_LOW_LOGPROB = -1.0
# A sound without a pitch is a noise, unless the model is sure that someone whispers.
_NO_SPEECH_WITHOUT_PITCH = 0.1
# Whisper's own 2.4 is also met by Hindi, and by anyone who repeats a sentence.
_LOOP_COMPRESSION = 4
_MAX_TOKENS_PER_SECOND = 12


@dataclass(frozen=True)
class SpeechOptions:
    """What a client asks of a recording."""

    task: Task
    language: str = ""
    prompt: str = ""
    temperature: float = 0.0
    needs_times: bool = False


class Segment(Struct):
    """A stretch of a transcript, with the fields that OpenAI gives it."""

    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Attempt:
    """One try at a window."""

    window: Window
    language_id: int | None
    """None has the worker detect it."""
    temperature: float
    has_times: bool


class WhisperFormat:
    """Writes the submits of one request, and reads their answers."""

    def __init__(self, name: str, model: Model, options: SpeechOptions) -> None:
        assert model.speech
        self._name = name
        self._model = model
        self._options = options
        self.tokens = model.speech
        self.language_id = self._given_language()
        self.prompt_ids = self._encode_prompt()
        if options.task != "transcribe" and options.task not in self.tokens.tasks:
            raise InvalidRequest(f"The model {name} cannot translate.", param="model")

    def language_name(self, language_id: int | None) -> str:
        """Return the name of a transcript's language, or "" if there was none to detect."""
        if self._options.task == "translate" or not self.tokens.languages:
            return "english"
        codes = {token_id: code for code, token_id in self.tokens.languages.items()}
        return "" if language_id is None else self.tokens.language_names[codes[language_id]]

    def submit(self, attempt: Attempt, samples: bytes) -> Submit:
        tokens, model = self.tokens, self._model
        ids = [tokens.previous, *self.prompt_ids] if self.prompt_ids else []
        ids.append(tokens.start)
        language_at = None
        if tokens.languages:
            if attempt.language_id is None:
                language_at = len(ids)
            ids += [attempt.language_id or tokens.start, tokens.tasks[self._options.task]]
        if not attempt.has_times:
            ids.append(tokens.no_timestamps)
        # Tries that the client has not asked to be random give the same text every time.
        seed = None if self._options.temperature else attempt.window.start
        return Submit(
            ids,
            max_tokens=model.own_context_length - len(ids),
            stop_ids=frozenset([tokens.end]),
            sampling=replace(model.sampling, temperature=attempt.temperature, seed=seed),
            audio=Audio(samples, language_at),
        )

    def text(self, ids: list[int]) -> str:
        words = (token_id for token_id in ids if token_id < self.tokens.end)
        return b"".join(map(self._model.tokenizer.bytes_of, words)).decode(errors="replace")

    def _given_language(self) -> int | None:
        given, names = self._options.language, self.tokens.language_names
        if not given:
            return None
        wanted = given.lower().partition("-")[0]
        for code, name in names.items():
            if wanted in (code, name):
                return self.tokens.languages.get(code)
        raise InvalidRequest(
            f"language is {quote(given)}; {self._name} knows {', '.join(sorted(names))}.",
            param="language",
        )

    def _encode_prompt(self) -> list[int]:
        text, tokenizer = self._options.prompt.strip(), self._model.tokenizer
        ids = tokenizer.encode(tokenizer.escape_markers(f" {text}")) if text else []
        limit = self._model.own_context_length // 2 - 1
        if len(ids) > limit:
            raise InvalidRequest(
                f"prompt has {len(ids)} tokens; {self._name} takes {limit}. Send only its end.",
                param="prompt",
            )
        return ids


class Answer:
    """What a model has written for an attempt."""

    def __init__(
        self, form: WhisperFormat, attempt: Attempt, output: Output, no_speech: float
    ) -> None:
        self._form = form
        self._attempt = attempt
        self._no_speech = no_speech
        self.is_cut_short = output.finish == "length"
        self._ids = output.token_ids if self.is_cut_short else output.token_ids[:-1]
        self._logprob = statistics.fmean(each.value for each in output.logprobs)
        text = form.text(self._ids).strip().encode()
        self._compression = len(text) / len(zlib.compress(text))

    @property
    def is_invented(self) -> bool:
        """Whether the model has written words for a window in which nobody seems to speak."""
        window = self._attempt.window
        if is_speech(window, self._no_speech):
            return False
        return not window.has_pitch or self._logprob < _LOW_LOGPROB or self.is_loop

    @property
    def is_loop(self) -> bool:
        """Whether it repeats itself for longer than anyone could have in that time."""
        window = self._attempt.window
        most = _MAX_TOKENS_PER_SECOND * (window.end - window.start) / SAMPLE_RATE
        is_too_long = self.is_cut_short or len(self._ids) > most
        return is_too_long and self._compression > _LOOP_COMPRESSION

    def read(self) -> tuple[list[Segment], int]:
        """Return the segments, and the sample up to which they cover the window.

        Whisper may stop in the middle of a segment, or open one and leave it to a later window.
        """
        window, pieces = self._attempt.window, self._pieces()
        if len(pieces) > 1 and not self._is_closed(pieces[-1]):
            segments = [self._segment(piece) for piece in pieces[:-1]]
            return segments, self._sample_at(pieces[-2][-1])
        return [self._segment(piece) for piece in pieces], window.end

    def _pieces(self) -> list[list[int]]:
        """Split the ids wherever one timestamp follows another."""
        pieces = [self._ids[:1]] if self._ids else []
        for before, token_id in itertools.pairwise(self._ids):
            if self._is_time(before) and self._is_time(token_id):
                pieces.append([])
            pieces[-1].append(token_id)
        return pieces

    def _segment(self, ids: list[int]) -> Segment:
        window = self._attempt.window
        start = self._sample_at(ids[0]) if self._is_time(ids[0]) else window.start
        end = self._sample_at(ids[-1]) if self._is_closed(ids) else window.end
        return Segment(
            id=0,
            seek=window.start // _SAMPLES_PER_SEEK,
            start=round(start / SAMPLE_RATE, 3),
            end=round(end / SAMPLE_RATE, 3),
            text=self._form.text(ids),
            tokens=ids,
            temperature=self._attempt.temperature,
            avg_logprob=self._logprob,
            compression_ratio=self._compression,
            no_speech_prob=self._no_speech,
        )

    def _is_time(self, token_id: int) -> bool:
        return token_id > self._form.tokens.no_timestamps

    def _is_closed(self, ids: list[int]) -> bool:
        return len(ids) > 1 and self._is_time(ids[-1])

    def _sample_at(self, timestamp: int) -> int:
        window = self._attempt.window
        steps = timestamp - self._form.tokens.no_timestamps - 1
        return min(window.start + steps * SAMPLES_PER_TOKEN, window.end)


def is_speech(window: Window, no_speech: float) -> bool:
    return no_speech <= (_NO_SPEECH if window.has_pitch else _NO_SPEECH_WITHOUT_PITCH)
