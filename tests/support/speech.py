"""An engine that writes what a test tells it to for each window, and recordings to send it."""

import numpy as np

from corral.protocol.wire import SAMPLE_RATE, Detection, Logprob, Output
from harness import models
from harness.recordings import file_of
from tests.support.scripted import ScriptedEngine

TRANSCRIBE = "/v1/audio/transcriptions"


def humming(seconds):
    """Passes for a voice: it has a pitch, and pauses twice a second."""
    times = np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    return (8000 * (times * 120 % 1 - 0.5) * (times % 0.5 < 0.3)).astype(np.int16)


def send(api, recording, path=TRANSCRIBE, **fields):
    file = recording if isinstance(recording, bytes) else file_of(recording)
    return api.http.post(path, files={"file": file}, data={"model": api.model} | fields)


class ScriptedWhisper(ScriptedEngine):
    """`writes` gives a submit's answer as a list of texts and of times in seconds."""

    def __init__(self):
        self.profile = models.profile(models.WHISPER)
        super().__init__(self.profile, 448)

    def reset(self):
        super().reset()
        self.submits = []
        self.writes = lambda submit: [0, " Hello there.", 1]
        self.no_speech, self.logprob, self.language = 0.01, -0.2, "en"

    def _advance(self, submit, done):
        tokens = self.profile.speech
        if submit.id in self.cancelled:
            return Output(submit.id, finish="cancelled")
        if not done:
            self._active[submit.id] = submit, 1
            language = None if submit.audio.language_at is None else tokens.languages[self.language]
            return Output(submit.id, detection=Detection(self.no_speech, language))
        if self.is_paused:
            return None
        ids = []
        for piece in self.writes(submit):
            if isinstance(piece, str):
                ids += self.tokenizer.encode(piece)
            elif submit.prompt_ids[-1] != tokens.no_timestamps:
                ids.append(tokens.no_timestamps + 1 + round(piece * 50))
        ids.append(tokens.end)
        return Output(submit.id, ids, [Logprob(self.logprob, [])] * len(ids), finish="stop")


def add_whisper(stack, name, **options):
    engine = ScriptedWhisper()
    return stack.run(engine, name, engine.profile, **options)
