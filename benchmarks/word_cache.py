"""What the word cache gains on English, code and other languages: python -m benchmarks.word_cache

Code is Python's standard library. Other languages are the translations of the system's programs.
"""

import contextlib
import gc
import gettext
import sysconfig
import time
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers

from corral.model.word_cache import WordCache, encode_with
from harness import models

TURN_CHARS, TURNS, CHATS = 2000, 12, 16
LOCALES = {"German": "de", "Russian": "ru", "Chinese": "zh_CN"}


def corpora():
    yield "English", "\n".join(topics.values())
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    yield "Python", "\n".join(path.read_text() for path in modules)
    for language, locale in LOCALES.items():
        messages = []
        # The catalogues that begin with "i" are lists of names, and a few old ones do not load.
        for path in sorted(Path("/usr/share/locale", locale, "LC_MESSAGES").glob("[!i]*.mo")):
            with path.open("rb") as file, contextlib.suppress(UnicodeDecodeError, IndexError):
                messages += gettext.GNUTranslations(file)._catalog.values()
        yield language, "\n".join(messages)


def workloads(text):
    """Prompts that each hold new text alone, and prompts that repeat their chat's earlier turns."""
    starts = range(0, CHATS * TURNS * TURN_CHARS, TURNS * TURN_CHARS)
    turns = [(start, start + turn * TURN_CHARS) for start in starts for turn in range(TURNS)]
    yield "new text", [text[at : at + TURN_CHARS] for _, at in turns]
    yield "growing chats", [text[start : at + TURN_CHARS] for start, at in turns]


def ratio(definition, prompts):
    """The cache's time over the bare tokenizer's. The first half of the prompts only warms it."""
    # One each, because a tokenizer has a cache of its own inside.
    inner, backend = (tokenizers.Tokenizer.from_str(definition) for _ in range(2))
    cache, cached, bare = WordCache(inner), 0, 0
    gc.freeze()  # As in the gateway. One full collection takes longer than all the prompts.
    for prompt in prompts[: len(prompts) // 2]:
        cache.encode(prompt)
        encode_with(backend, prompt)
    for prompt in prompts[len(prompts) // 2 :]:
        start = time.perf_counter()
        ids = cache.encode(prompt)
        middle = time.perf_counter()
        expected = encode_with(backend, prompt)
        cached, bare = cached + middle - start, bare + time.perf_counter() - middle
        assert ids == expected
    return cached / bare


definition = models.profile(models.GRANITE).tokenizer
for name, text in corpora():
    if len(text) < CHATS * TURNS * TURN_CHARS:
        print(f"{name}: this machine has too little text")
        continue
    ratios = (f"{kind} {ratio(definition, prompts):.2f}" for kind, prompts in workloads(text))
    print(f"{name}: {', '.join(ratios)}")
