"""GGUF files for tests, and texts on which tokenizers tend to differ."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

import psutil
from hypothesis import strategies as st

from harness.gguf_files import write_gguf

# llama.cpp is a gigabyte to install, so the tests that run it exist only where it is.
HAS_LLAMA_CPP = bool(shutil.which("llama-server"))

SAMPLES = [
    "Hello, world! I'VE said it's 1234567.89, isn't it?",
    "def f():\n    if  x:\n\t\treturn [a/b]\r\n\n  \n",
    " iPhone XMLParser a  1\n\n2 ²½ $foo ._bar",
    "我想在apple工作1314151天～ カタカナ нещо ที่นี่ हिन्दी Việt 🦙😶\u200d🌫️",
]
_WORDS = [*" ".join(SAMPLES).split(" "), " ", "  ", "\n"]
TEXTS = st.lists(st.text() | st.sampled_from(_WORDS)).map("".join)

_FOLDER = tempfile.TemporaryDirectory(prefix="gguf-")


@functools.cache
def vocabulary_file(model):
    """A file with a checkpoint's metadata and no weights."""
    return write_gguf(model, Path(tempfile.mkdtemp(dir=_FOLDER.name)) / "model.gguf", None)


def stand_in_program(folder, monkeypatch, script="exit 1"):
    """Make a shell script the only `llama-server` on the PATH."""
    program = folder / "bin" / "llama-server"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")


def servers_under(pid):
    """The running `llama-server`s among a process's descendants."""
    servers = []
    for each in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if each.name() == "llama-server" and each.status() != psutil.STATUS_ZOMBIE:
                servers.append(each)
    return servers
