"""Runs a recording's windows on the fleet, several at a time, and puts their text in order."""

import math
from collections import deque
from dataclasses import dataclass, field, replace

from corral.gateway.accounts.quotas import Demand
from corral.gateway.audio.messages import Window
from corral.gateway.audio.recording import Recording
from corral.gateway.audio.whisper import (
    SAMPLES_PER_TOKEN,
    Answer,
    Attempt,
    Segment,
    SpeechOptions,
    WhisperFormat,
    is_speech,
)
from corral.gateway.fleet.dispatch import Dispatcher
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.run import addressed, dispatch
from corral.gateway.output.stream import Usage
from corral.protocol.wire import SAMPLE_RATE, Detection, Output

# Each holds up to a megabyte, here and at its worker.
_WINDOWS_PER_WORKER, _MAX_WINDOWS = 16, 64
_TEMPERATURE_STEP = 0.2
# Less sound than this after a window's last segment is the tail of its last word.
_SHORTEST_REST = SAMPLE_RATE // 4
# Bounds the attempts at a window, whatever times a model writes.
_LEAST_PROGRESS = SAMPLE_RATE // 2


@dataclass(eq=False)
class _Part:
    """One window of the recording, across the attempts at it and at what they leave of it."""

    attempt: Attempt
    no_speech: float = 0.0
    segments: list[Segment] = field(default_factory=list)
    is_done: bool = False


class Transcription:
    """A recording's transcript in the making. `start` it, and call `more` until it `is_done`."""

    def __init__(
        self,
        context: RequestContext,
        model: str | None,
        options: SpeechOptions,
        recording: Recording,
    ) -> None:
        self.segments: list[Segment] = []
        self.seconds = recording.seconds
        self.audio_tokens = _tokens_for(recording.samples)
        self.usage = Usage(0)
        self._context = context
        self._model = model
        self._options = options
        self._recording = recording
        self._upcoming = deque(recording.windows)
        self._parts = deque[_Part]()
        """The windows that have been sent and not yet returned by `more`, in order."""
        self._running: dict[int, _Part] = {}
        self._retries: list[_Part] = []
        self._sent = 0
        self._detecting: _Part | None = None
        """The window for whose language the later ones wait."""
        self._language_id: int | None = None
        """That of the windows still to be sent, once it is known."""
        self._written_in: int | None = None
        """The language of the first segment."""

    @property
    def is_done(self) -> bool:
        return not (self._upcoming or self._parts)

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def language(self) -> str:
        return self._format.language_name(self._written_in)

    async def start(self) -> None:
        """Return once a worker has begun, by when any refusal has been raised."""
        await self._context.with_fallbacks(self._start)
        assert self._context.choice
        self._context.choice.settle()

    async def more(self) -> list[Segment]:
        """Wait for the next window in order, and return its segments."""
        while not (self._parts and self._parts[0].is_done):
            await self._advance()
        part = self._parts.popleft()
        segments = [segment for segment in part.segments if segment.text.strip()]
        for segment in segments:
            segment.id = len(self.segments)
            self.segments.append(segment)
        if segments and self._written_in is None:
            self._written_in = part.attempt.language_id
        self._charge_up_to(part.attempt.window.end)
        return segments

    async def _start(self) -> None:
        context, windows = self._context, self._recording.windows
        self._pool = await context.pool_to_run(self._model, "transcription", what="transcription")
        self._format = WhisperFormat(self._pool.name, self._pool.model, self._options)
        self._language_id = self._written_in = self._format.language_id
        # Another model may have been sent windows, though it has begun none.
        self._upcoming = deque(windows)
        self._parts.clear()
        self._running.clear()
        self._sent = 0
        self._detecting = None

        self.usage = Usage(self.audio_tokens + len(self._format.prompt_ids))
        room = self._pool.context_length
        total = self.usage.prompt_tokens + len(windows) * room
        demand = Demand(total, one_answer=total // max(len(windows), 1))
        self._dispatcher: Dispatcher = await dispatch(
            context, self._pool, self.usage, demand, iter(()), self._feed
        )
        self._charge_up_to(0)
        context.needs_no_worker = not windows
        if windows:
            await self._advance()

    def _charge_up_to(self, sample: int) -> None:
        """Count the recording as far as it is transcribed, for a client that leaves early."""
        audio_tokens = self.audio_tokens if self.is_done else _tokens_for(sample)
        self.usage.prompt_tokens = audio_tokens + len(self._format.prompt_ids)

    async def _advance(self) -> None:
        """Send what there is room for, and wait for an output."""
        while self._retries:
            await self._send(self._retries.pop())
        workers = len(self._context.services.fleet.ready_links(self._pool))
        limit = min(_WINDOWS_PER_WORKER * max(workers, 1), _MAX_WINDOWS)
        while self._upcoming and len(self._running) < limit and not self._detecting:
            await self._send(self._next_part())
        await self._dispatcher.deliver()

    def _next_part(self) -> _Part:
        # As in transformers, a clip whose times nobody wants is written without any.
        has_times = self._options.needs_times or not self._recording.is_clip
        window = self._upcoming.popleft()
        part = _Part(Attempt(window, self._language_id, self._options.temperature, has_times))
        self._parts.append(part)
        if self._language_id is None and self._format.tokens.languages:
            self._detecting = part
        return part

    async def _send(self, part: _Part) -> None:
        samples = await self._recording.read(part.attempt.window)
        submit = addressed(self._context, self._pool, self._format.submit(part.attempt, samples))
        self._running[self._sent] = part
        self._dispatcher.add(self._sent, submit)
        self._sent += 1

    def _feed(self, index: int, output: Output) -> bool:
        part = self._running[index]
        if output.detection:
            self._note_detection(part, output.detection)
        if output.finish:
            del self._running[index]
            self.usage.completion_tokens += len(output.token_ids)
            answer = Answer(self._format, part.attempt, output, part.no_speech)
            if attempt := self._take(part, answer):
                part.attempt = attempt
                self._retries.append(part)
            else:
                part.is_done = True
        return False

    def _note_detection(self, part: _Part, detection: Detection) -> None:
        """Keep the language of the first window that has speech, for all that follow."""
        part.no_speech = detection.no_speech
        if part is self._detecting:
            self._detecting = None
            part.attempt = replace(part.attempt, language_id=detection.language_id)
            if is_speech(part.attempt.window, detection.no_speech):
                self._language_id = detection.language_id

    def _take(self, part: _Part, answer: Answer) -> Attempt | None:
        """Keep what is good of an answer. Return the attempt that the window still needs."""
        attempt, window = part.attempt, part.attempt.window
        if answer.is_invented:
            return None
        if answer.is_loop and attempt.temperature < 1:
            warmer = min(round(attempt.temperature + _TEMPERATURE_STEP, 2), 1.0)
            return replace(attempt, temperature=warmer)
        if answer.is_cut_short and not attempt.has_times:
            return replace(attempt, has_times=True)
        segments, reached = answer.read()
        part.segments += segments
        reached = max(reached, window.start + _LEAST_PROGRESS)
        if window.sound_end - reached < _SHORTEST_REST:
            return None
        rest = Window(reached, window.end, window.sound_end, window.has_pitch)
        return replace(attempt, window=rest, temperature=self._options.temperature)


def _tokens_for(samples: int) -> int:
    return math.ceil(samples / SAMPLES_PER_TOKEN)
