"""The windows that are being transcribed, and one step of them all."""

import torch
from torch import Tensor

from corral.protocol.profile import SpeechTokens
from corral.protocol.wire import Detection, Logprob, Output, Submit
from corral.workers.engines.hf.speech.model import SlottedWhisper
from corral.workers.engines.hf.speech.timestamps import forbid_misplaced, prefer_timestamp
from corral.workers.sampling.history import TokenHistory
from corral.workers.sampling.penalties import penalize
from corral.workers.sampling.sampler import draw_tokens

_OVERFLOW = "The model's output is not numbers. If it runs in float16, try another --dtype."


class _Window(TokenHistory[list[int]]):
    """A window's prompt and its answer so far."""

    def __init__(self, submit: Submit) -> None:
        super().__init__(submit, list(submit.prompt_ids))
        self.logprobs: list[Logprob] = []

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.submit.prompt_ids) :]

    def add(self, token_id: int, logprob: float) -> Output | None:
        """Take the next token, and return the whole answer if that ends it."""
        submit = self.submit
        if not logprob > -torch.inf:
            return Output(submit.id, finish="error", error=_OVERFLOW)
        self.tokens.append(token_id)
        self.logprobs.append(Logprob(logprob, []))
        if token_id in submit.stop_ids:
            return Output(submit.id, self.answer, self.logprobs, finish="stop")
        if self.generated >= submit.max_tokens:
            return Output(submit.id, self.answer, self.logprobs, finish="length")
        return None


class WindowBatch:
    """The running windows. They fill the first slots, so that a step reads the caches in place."""

    def __init__(self, model: SlottedWhisper, tokens: SpeechTokens) -> None:
        self._model = model
        self._tokens = tokens
        self._languages = list(tokens.languages.values())
        self._windows: list[_Window] = []

    @torch.inference_mode()
    def step(self, new: Submit | None, cancelled: set[int]) -> list[Output]:
        """Drop the cancelled windows, start a new one, and give each of them a token."""
        self._remove(cancelled)
        outputs = [Output(submit_id, finish="cancelled") for submit_id in cancelled]
        if new:
            outputs.append(Output(new.id, detection=self._start(new)))
        if windows := self._windows:
            last_tokens = [window.tokens[-1:] for window in windows]
            logits = self._model.decode(0, last_tokens, [len(each.tokens) - 1 for each in windows])
            for window, token_id, logprob in zip(windows, *self._choose(logits), strict=True):
                if answer := window.add(token_id, logprob):
                    outputs.append(answer)
        self._remove({output.id for output in outputs if output.finish})
        return outputs

    def _start(self, submit: Submit) -> Detection:
        """Encode a window, and compute all of its prompt but the last token."""
        assert submit.audio
        slot, window = len(self._windows), _Window(submit)
        self._model.encode(slot, submit.audio.samples)
        # Without the prompt, whose words would suggest speech and a language.
        logits = self._model.decode(slot, [[self._tokens.start]], [0])[0]
        no_speech = logits.softmax(0)[self._tokens.no_speech].item()
        language_id = None
        if submit.audio.language_at is not None:
            language_id = self._languages[logits[self._languages].argmax()]
            window.tokens[submit.audio.language_at] = language_id
        if len(window.tokens) > 1:
            self._model.decode(slot, [window.tokens[:-1]], [0])
        self._windows.append(window)
        return Detection(no_speech, language_id)

    def _choose(self, logits: Tensor) -> tuple[list[int], list[float]]:
        """Return each window's next token, and its log-probability among those allowed."""
        rows = dict(enumerate(self._windows))
        penalize(logits, rows)
        for row, window in rows.items():
            if window.submit.prompt_ids[-1] != self._tokens.no_timestamps:
                forbid_misplaced(logits[row], window.answer, self._tokens)
                prefer_timestamp(logits[row], self._tokens)
        token_ids = draw_tokens(logits, rows)
        logprobs = logits.log_softmax(1).gather(1, token_ids[:, None])
        return token_ids.tolist(), logprobs[:, 0].tolist()

    def _remove(self, submit_ids: set[int]) -> None:
        """Drop windows, and fill each one's slot with the last."""
        for slot in reversed(range(len(self._windows))):
            if self._windows[slot].submit.id in submit_ids:
                last = self._windows.pop()
                if slot < len(self._windows):
                    self._model.move(len(self._windows), slot)
                    self._windows[slot] = last
