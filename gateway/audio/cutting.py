"""Cuts a recording into windows at its pauses, and leaves out its silences.

Whisper garbles a word that is cut in two, and invents words for a window in which nobody speaks.
"""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from corral.gateway.audio.messages import Window
from corral.protocol.wire import SAMPLE_RATE, WINDOW_SECONDS

Powers = NDArray[np.float64]

_FRAMES_PER_SECOND = 50
_FRAME = SAMPLE_RATE // _FRAMES_PER_SECOND
_WINDOW = WINDOW_SECONDS * _FRAMES_PER_SECOND
_VOICE_BAND = slice(200 // _FRAMES_PER_SECOND, 4000 // _FRAMES_PER_SECOND)

# Lengths, in frames.
_SYLLABLE = 7
_PAUSE = 15
_MARGIN = 25
_LONG_SILENCE = 5 * _FRAMES_PER_SECOND
_EARLIEST_CUT, _LATEST_CUT = 20 * _FRAMES_PER_SECOND, 29 * _FRAMES_PER_SECOND
_NEARBY = 2 * _FRAMES_PER_SECOND

# As a mean square of 16-bit samples, this is 80 dB below the loudest.
_INAUDIBLE = 10
# A voice rises and falls by far more than these 4 dB, and hum or hiss by less.
_ABOVE_BACKGROUND = 2.5

_PITCH_FFT = 1024
_FREQUENCIES = np.fft.rfftfreq(_PITCH_FFT, 1 / SAMPLE_RATE)
_HARMONICS = (_FREQUENCIES > 150) & (_FREQUENCIES < 2000)
_PERIODS = slice(SAMPLE_RATE // 400, SAMPLE_RATE // 60)
# Noises reach about 0.23, and speech 0.3 even under a noise that is louder than itself.
_PERIODIC = 0.27


def cut_windows(samples: BinaryIO, count: int) -> list[Window]:
    """Return the windows of `count` samples. A recording that fits in one is left whole."""
    powers = _powers(samples)
    sounds = np.flatnonzero(_has_sound(powers))
    if not len(sounds):
        return []
    is_clip = len(powers) <= _WINDOW
    windows = []
    for frames in [(0, _WINDOW, sounds[-1] + 1)] if is_clip else _spans(powers, sounds):
        start, end, sound_end = (min(int(frame) * _FRAME, count) for frame in frames)
        samples.seek(2 * start)
        windows.append(Window(start, end, sound_end, _has_pitch(samples.read(2 * (end - start)))))
    return windows


def _powers(samples: BinaryIO) -> Powers:
    """Return each frame's mean square, within the frequencies of a voice."""
    taper = np.hanning(_FRAME)
    parts = []
    while data := samples.read(2 * _FRAME * _WINDOW):
        block = np.frombuffer(data, "<i2")
        frames = np.pad(block, (0, -len(block) % _FRAME), "reflect").reshape(-1, _FRAME)
        spectrum = np.abs(np.fft.rfft(frames * taper)[:, _VOICE_BAND]) ** 2
        parts.append(2 * spectrum.sum(axis=1) / (_FRAME * np.sum(taper**2)))
    return np.concatenate(parts)


def _has_sound(powers: Powers) -> NDArray[np.bool_]:
    """Return for each frame whether it stands out from the quietest moment near it."""
    levels = _around(powers, _SYLLABLE).mean(axis=1)
    background = _around(levels, 2 * _NEARBY + 1).min(axis=1)
    return np.asarray(levels > np.maximum(background * _ABOVE_BACKGROUND, _INAUDIBLE))


def _has_pitch(data: bytes) -> bool:
    """Return whether three frames in a row repeat themselves at the period of a voice."""
    block = np.pad(np.frombuffer(data, "<i2"), (0, 4 * _FRAME))
    frames = sliding_window_view(block, 2 * _FRAME)[::_FRAME]
    # Two seconds at a time, since speech shows itself in the first of them.
    for first in range(0, len(frames) - 2, _NEARBY):
        tapered = frames[first : first + _NEARBY + 2] * np.hanning(2 * _FRAME)
        # With magnitudes in place of powers, a rumble's few frequencies do not pass for a pitch.
        spectrum = np.abs(np.fft.rfft(tapered, _PITCH_FFT)) * _HARMONICS
        correlation = np.fft.irfft(spectrum)
        is_periodic = correlation[:, _PERIODS].max(axis=1) > _PERIODIC * correlation[:, 0]
        if sliding_window_view(is_periodic, 3).all(axis=1).any():
            return True
    return False


def _spans(powers: Powers, sounds: NDArray[np.intp]) -> Iterator[tuple[int, int, int]]:
    """Yield each window's start, its end and the end of its sound, in frames."""
    levels = _around(powers, _PAUSE).mean(axis=1)
    end = 0
    for passage in np.split(sounds, np.flatnonzero(np.diff(sounds) > _LONG_SILENCE) + 1):
        while len(passage):
            start = max(passage[0] - _MARGIN, end)
            end = passage[-1] + _MARGIN
            if end - start > _WINDOW:
                end = _quietest(levels, start + _EARLIEST_CUT, start + _LATEST_CUT)
            inside, passage = np.split(passage, [np.searchsorted(passage, end)])
            end = min(end, inside[-1] + _MARGIN)
            yield start, end, inside[-1] + 1


def _quietest(levels: Powers, first: int, last: int) -> int:
    """Return the quietest frame of a range. Of about equal ones, the latest makes fewer windows."""
    candidates = levels[first:last]
    is_quiet = candidates <= max(candidates.min() * 1.5, _INAUDIBLE)
    return first + int(np.flatnonzero(is_quiet)[-1])


def _around(values: Powers, width: int) -> Powers:
    """Return a view with a row for each value, which holds it amid its neighbours."""
    return sliding_window_view(np.pad(values, width // 2, "reflect"), width)
