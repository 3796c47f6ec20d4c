"""The helper process that decodes recordings with PyAV.

It is a process because decoders read untrusted files, and take seconds over a long one.
"""

import errno
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import av
import msgspec
import numpy as np
from av.container import InputContainer

from corral.errors import InvalidRequest
from corral.gateway.audio.cutting import cut_windows
from corral.gateway.audio.messages import Decoded, DecodeRequest, Refusal
from corral.protocol.wire import SAMPLE_RATE
from corral.runtime.helpers import answer_questions

# Playlists are not among these formats, and without a protocol none can open a file or a URL.
_FORMATS = "aac,ac3,aiff,amr,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# These state their length and their packets' times. Of others, FFmpeg may only have a guess.
_TIMED_FORMATS = ("flac", "matroska", "mov")
# A tag amid an MP3's frames, or a last frame that is not whole, loses no word.
_MAX_BAD_PACKETS = 4
_MAX_MISSING_SECONDS = 2
_MAX_DRIFT_SECONDS = 0.1
_MAX_MEMORY = 2**32


class _Mixer:
    """Mixes channels in equal parts.

    FFmpeg's mix leaves out what it takes for a subwoofer's channel, which a recorder uses for one
    more microphone. And in a plain sum, a microphone that is wired the wrong way round is silent.
    """

    def __init__(self, channels: int) -> None:
        self._channels = channels
        self._likeness = np.zeros(channels)
        """Of each channel to the first, so far."""

    def mix(self, frame: av.AudioFrame) -> bytes:
        data = memoryview(frame.planes[0])[: 2 * frame.samples * self._channels]
        if self._channels == 1:
            return bytes(data)
        channels = np.frombuffer(data, "<i2").reshape(-1, self._channels).astype(float)
        self._likeness += channels[:, 0] @ channels
        signs = np.where(self._likeness < -self._likeness[0] / 2, -1, 1)
        mixed = np.rint(channels @ signs / self._channels)
        return bytes(np.minimum(mixed, 2**15 - 1).astype("<i2").data)


class _SampleWriter:
    """Writes frames of any format to a file, as a model takes them."""

    def __init__(self, file: BinaryIO, max_seconds: int) -> None:
        self.count = 0
        self._file = file
        self._max_seconds = max_seconds
        self._format: tuple[str, str, int] | None = None
        self._resampler: av.AudioResampler | None = None
        self._mixer = _Mixer(1)

    def check_length(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise InvalidRequest(
                f"it is at least {seconds:.1f} seconds long; "
                f"the limit is {self._max_seconds} (--max-audio-seconds)"
            )

    def write(self, frame: av.AudioFrame) -> None:
        frame_format = frame.format.name, frame.layout.name, frame.sample_rate
        if frame_format != self._format:
            self.flush()
            self._format = frame_format
            self._resampler = av.AudioResampler("s16", frame.layout, SAMPLE_RATE)
            self._mixer = _Mixer(frame.layout.nb_channels)
        frame.pts = None
        self._resample(frame)

    def skip_to(self, seconds: float) -> None:
        """Leave silence for a gap, so that later times stay those of the file."""
        if seconds > self.count / SAMPLE_RATE + _MAX_DRIFT_SECONDS:
            self.check_length(seconds)
            self.count = round(seconds * SAMPLE_RATE)
            self._file.seek(2 * self.count)

    def flush(self) -> None:
        self._resample(None)

    def _resample(self, frame: av.AudioFrame | None) -> None:
        for resampled in self._resampler.resample(frame) if self._resampler else ():
            self.count += resampled.samples
            self.check_length(self.count / SAMPLE_RATE)
            self._file.write(self._mixer.mix(resampled))


def decode(request: DecodeRequest) -> Decoded:
    """Write a file's sound to the target, and return its windows."""
    with Path(request.source).open("rb") as source, Path(request.target).open("w+b") as target:
        writer = _SampleWriter(target, request.max_seconds)
        with _open(source) as container:
            _copy_sound(container, writer)
        if not writer.count:
            raise InvalidRequest("its sound track is empty")
        target.seek(0)
        return Decoded(writer.count, cut_windows(target, writer.count))


def _open(source: BinaryIO) -> InputContainer:
    try:
        return av.open(source, "r", container_options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError):  # A damaged file can make FFmpeg seek to before its start.
        raise InvalidRequest(
            "it is damaged, or is no recording. Send FLAC, MP3, MP4, M4A, MPEG, Ogg, WAV or WebM"
        ) from None


def _copy_sound(container: InputContainer, writer: _SampleWriter) -> None:
    is_timed = container.format.name.startswith(_TIMED_FORMATS)
    origin = (container.start_time or 0) / av.time_base
    stated = (container.duration or 0) / av.time_base if is_timed else 0
    writer.check_length(stated - origin)
    for frame in _frames(container, stated):
        if is_timed and frame.time is not None:
            writer.skip_to(frame.time - origin)
        writer.write(frame)
    writer.flush()


def _frames(container: InputContainer, stated_seconds: float) -> Iterator[av.AudioFrame]:
    """Yield the frames of the main sound track. Refuse a file of which a part is lost."""
    track = container.streams.best("audio")
    if track is None:
        raise InvalidRequest("it has no sound track that can be decoded")
    bad_packets, reached = 0, 0.0
    packet: Any
    for packet in container.demux():
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != track.index:
            continue
        try:
            yield from packet.decode()
        except av.FFmpegError:
            bad_packets += 1
            if bad_packets > _MAX_BAD_PACKETS:
                raise InvalidRequest(f"it is damaged at {reached:.0f} seconds") from None
    if reached < stated_seconds - _MAX_MISSING_SECONDS:
        raise InvalidRequest(f"it breaks off after {reached:.0f} of {stated_seconds:.0f} seconds")


def _answer(line: bytes) -> Any:
    answer: Decoded | Refusal
    try:
        answer = decode(msgspec.json.decode(line, type=DecodeRequest))
    except InvalidRequest as error:
        answer = Refusal(str(error))
    except av.FFmpegError as error:
        answer = Refusal(f"it is damaged ({error.strerror})")
    except OSError as error:
        if error.errno == errno.EINVAL:  # A seek to a place that cannot be.
            answer = Refusal("it is damaged")
        else:
            answer = Refusal(str(error.strerror), is_files_fault=False)
    return msgspec.to_builtins(answer)


if __name__ == "__main__":
    answer_questions(_answer, _MAX_MEMORY)
