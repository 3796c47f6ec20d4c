"""The helper process that decodes images and runs models' processors on them.

It is a process because decoders read untrusted files, and transformers is large and slow to import.
"""

import functools
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from cachetools import LRUCache

from corral.errors import InvalidRequest, SetupError, first_line
from corral.gateway.images.messages import Answer, Expansion, ImageRefusal, ImageRequest, Unknown
from corral.model.images import decode_image, stated_size
from corral.model.processor import expand_size, load_processor

_processors = LRUCache[str, Any](16)


def _answer(question: ImageRequest, max_pixels: int) -> Answer:
    try:
        width, height = stated_size(question.data)
        if width * height > max_pixels:
            return ImageRefusal(
                f"it has {width}x{height} pixels, which is {width * height}; "
                f"the limit is {max_pixels} (--max-image-pixels)"
            )
        if question.files:
            _processors[question.revision] = _load(question.files)
        if question.revision not in _processors:
            return Unknown()
        return _expansion(question.revision, decode_image(question.data).size)
    except InvalidRequest as error:
        return ImageRefusal(str(error))
    except SetupError as error:
        return ImageRefusal(str(error), blames_model=True)


def _load(files: dict[str, str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, Path(name).name).write_text(text, "utf-8")
        try:
            return load_processor(Path(folder))
        except SetupError as error:
            raise SetupError(str(error).replace(folder, "the model")) from None


@functools.lru_cache(256)
def _expansion(revision: str, size: tuple[int, int]) -> Answer:
    """Only an image's size decides its tokens, so a blank one stands for all of that size."""
    processor = _processors[revision]
    try:
        return Expansion(processor.image_token, expand_size(processor, size))
    except Exception as error:  # Such as for a picture that is too narrow for the model.
        return ImageRefusal(f"the model's processor refuses it ({first_line(error).rstrip('.')})")


def main() -> None:
    """For each line with a question, print one with the answer. The argument bounds the pixels."""
    for line in sys.stdin.buffer:
        answer = _answer(msgspec.json.decode(line, type=ImageRequest), max_pixels=int(sys.argv[1]))
        # A library's warning may have left a line open.
        sys.stdout.buffer.write(b"\n%b\n" % msgspec.json.encode(answer))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
