"""Looks for texts on which one of Corral's own parsers crashes, or takes more than linear time.

Run `python -m benchmarks.fuzz [--seconds 60] [--seed 0] [--templates FOLDER] [PARSER ...]`. Each
input is a few fragments, of which two runs are repeated. It is parsed at one size and at four
times that, and reported if the time grows much faster. The exit code is 1 if anything is found.
"""

import argparse
import contextlib
import functools
import random
import re
import signal
import sys
import time
import traceback
from pathlib import Path

from msgspec.structs import replace

from corral.cli.batch.template import PromptTemplate
from corral.client.sse import EventReader
from corral.errors import CorralError
from corral.gateway.constraints import compiler, regex
from corral.gateway.constraints.schema import dialects, matching, patterns
from corral.gateway.generation import report
from corral.gateway.jobs import batch_input
from corral.gateway.prompt.model import Model
from corral.model.replies.builtin import THINK, TOOL_FORMATS
from corral.model.replies.formats import ReplyFormat
from corral.model.replies.parser import Expectation, ReplyParser, Syntax
from corral.records import read_records
from corral.webui.errors import explain
from corral.webui.markdown import render_blocks
from harness import models

# Four times the text takes four times as long if the time is linear, and 16 times if quadratic.
MOST_GROWTH = 8
NOISE_SECONDS, MOST_SECONDS = 0.004, 2
TIMED_EVERY = 20
"""One input in this many is timed. The others are short, and tried for crashes alone."""
# In a fragment, this stands for the number of the repetition, so that names differ.
COUNTER = "§"

SIGNS = [*"\\\"'`[](){}<>|*+-_#$&!?^~:;,.=/ \t\n\r01aé…\u2028", "  ", COUNTER]
MARKDOWN = [
    *("\n\n", "    ", "**", "~~", "```", "```\n", "$$", "\\(", "\\)", "\\[ ", "\\]", "> ", "- "),
    *("1. ", "# ", "a|b\n", "-|-\n", "a|b|c\n", "|-", "|a", "\\|", "](", "](http://a", "http://a"),
    *("<http://a", ' "', " (", "![", "*a ", "a* ", "---\n", "&#", "$1"),
]
TABLES = ["question,answer\n", "question", "text\n", "text\t", "messages\n", "a,b\n", '""', "c§,"]
VALUES = [
    *('{"text": "a"}', '{"text": ', '{"messages": [', '{"role": "user", "content": "a"}', "null"),
    *('{"from": "function_call", "value": {"name": "f"}},', '{"from": "observation"},', "]}"),
    *('"k§": ', '"k§": [{}], ', '"k§": 1, ', '{"seed_examples": [', '"a", ', "\\ud800", "1e999"),
]
YAML = [
    *("text: ", "text: a\n", "- ", "- text: a\n", "k§: ", "k§: a\n", "---\n", "? ", "&a ", "*a"),
    *("*a, ", "a: &a [a, a]\n", "messages: ", "role: user\n", "!!", "|\n", "%YAML ", "\\U", "\\x"),
    *("seed_examples:\n", "<<: ", "FFFFFFFF", "questions_and_answers:\n"),
]
PATTERNS = [
    *("(?:", "(?=", "(?!", "(?<", "(?P<", "(?s", "(?i)", "(?", "[^", "[^]", "[a-z]", "[:alpha:]"),
    *("\\p{", "\\x{", "\\u{", "\\k<", "\\d", "\\1", "\\c", "{1,", "{2}", ".*", "s", "p", "//"),
]
MESSAGES = [
    *("messages[0].content[1]", ", or ", " `corral ", " (--", "it was ", '\\"', "{{", "data: "),
    '"custom_id": "',
]
CALLS = ['"a": ', '{"a": "', "{'a': ", '"a": \'a', "\\u00", "true", "f", "<think>", "</think>"]
TOOLS = {"f": {"properties": {"a_parameter": {"type": ["string", "array"]}}}}


class TooSlow(BaseException):
    pass


def parse_records(text, name, columns):
    read_records(name, text.encode(), columns=columns)


def parse_pattern(text):
    """Run the parsers that come before llguidance, and ours that come after `re` has read it."""
    with contextlib.suppress(ValueError):  # Its refusal of a possessive repeat.
        regex.translate(text)
    dialects.to_javascript(text)
    compiler._EXTENSIONS.search(compiler._LITERALS.sub(r"\1", text))
    patterns.can_parse(text)
    patterns._DOT_ALL.search(text)
    if len(text) < 200 and not matching.syntax_error(text):
        patterns.translate(text)


def parse_message(text):
    report._cause(CorralError(text))
    explain(CorralError(text))
    PromptTemplate(text)
    batch_input._custom_id_of(text.encode())
    events = EventReader()
    for piece in pieces_of(text):
        with contextlib.suppress(ValueError):  # The client explains what is no JSON.
            events.feed(piece.encode())


def parse_reply(text, syntax, expected):
    parser = ReplyParser(syntax, expected)
    for piece in pieces_of(text):
        parser.feed(piece)
    parser.end(cut=False)


def pieces_of(text):
    return [text[start : start + 16] for start in range(0, len(text), 16)]


def reply_parsers(templates):
    model = Model(models.profile(models.SMOL))
    formats = []
    for calls in TOOL_FORMATS.values():
        form = ReplyFormat(reasoning=THINK, thinks=False, calls=calls)
        formats.append((Syntax(form, model.tokenizer, ()), calls[0].spell([("f", '{"a": "b"}')])))
    for path in sorted(templates.glob("*.jinja")) if templates else ():
        profile = replace(models.profile(models.SMOL), chat_template=path.read_text())
        replies = Model(profile).builder(with_tools=True).replies
        if replies.is_templates_own:
            formats.append((replies.syntax, replies.example.replace("function_name", "f")))
    for syntax, example in formats:
        ends = [word.end() for word in re.finditer(r"\w+|\W", example)]
        fragments = [example[:end] for end in ends] + [example[end:] for end in ends]
        fragments += syntax.form.literals().split() + CALLS
        for streams in (True, False):
            expected = Expectation(tools=TOOLS, streams_calls=streams)
            yield functools.partial(parse_reply, syntax=syntax, expected=expected), fragments


def record_parsers(templates):
    for name, fragments in (("a.csv", TABLES), ("a.json", VALUES), ("a.yaml", YAML)):
        for columns in (None, ["text"]):
            yield functools.partial(parse_records, name=name, columns=columns), fragments


# With the first size. Growth inside a regex shows later than growth in a loop of Python's.
PARSERS = {
    "markdown": (lambda _: [(render_blocks, MARKDOWN)], 600),
    "records": (record_parsers, 1500),
    "replies": (reply_parsers, 1500),
    "patterns": (lambda _: [(parse_pattern, PATTERNS)], 2000),
    "messages": (lambda _: [(parse_message, MESSAGES)], 3000),
}


def draw(rng, fragments):
    """Return five runs of fragments. The second and the fourth are the ones to repeat."""
    runs = []
    for fewest, most in ((0, 2), (1, 3), (0, 2), (0, 1), (0, 2)):
        sources = rng.choices([fragments, SIGNS], k=rng.randint(fewest, most))
        runs.append("".join(map(rng.choice, sources)))
    return runs


def grow(runs, size):
    start, first, middle, second, end = runs
    numbers = range(size // len(first + second or COUNTER) + 1)
    firsts = "".join(first.replace(COUNTER, str(number)) for number in numbers)
    seconds = "".join(second.replace(COUNTER, str(number)) for number in numbers)
    return start + firsts + middle + seconds + end


def seconds_for(parse, text):
    started = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        with contextlib.suppress(CorralError):
            parse(text)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return time.process_time() - started


def fault_of(parse, runs, sizes):
    """Return what is wrong with how the parser takes this input, or None."""
    try:
        shorter = seconds_for(parse, grow(runs, sizes[0]))
        for size in sizes[1:]:
            longer = seconds_for(parse, grow(runs, size))
            if longer < max(MOST_GROWTH * shorter, NOISE_SECONDS):
                return None
            shorter = longer
    except TooSlow as error:
        return f"over {MOST_SECONDS} s in {place_of(error)}"
    except Exception as error:
        return f"{type(error).__name__} in {place_of(error)}"
    return "more than linear" if sizes[1:] else None


def place_of(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "corral" in Path(frame.filename).parts] or frames
    return f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"


def fuzz(name, parsers, size, seconds, rng):
    """Try inputs for a while, print the faults, and return how many there were."""
    deadline = time.process_time() + seconds
    inputs, faults = 0, 0
    while time.process_time() < deadline:
        parse, fragments = rng.choice(parsers)
        runs = draw(rng, fragments)
        inputs += 1
        # The later steps tell growth from noise, and from a cost that reaches a bound.
        is_timed = inputs % TIMED_EVERY == 0
        sizes = [size, 4 * size, 16 * size, 64 * size] if is_timed else [rng.randrange(40)]
        if fault := fault_of(parse, runs, sizes):
            faults += 1
            print(f"{name}: {fault}: {runs} {getattr(parse, 'keywords', {}).get('name', '')}")
    print(f"{name}: {inputs} inputs, {inputs // TIMED_EVERY} timed, {faults} faults", flush=True)
    return faults


def interrupt(*_):
    raise TooSlow


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("parsers", nargs="*", metavar="PARSER", help=", ".join(PARSERS))
    flags.add_argument("--seconds", type=float, default=60, help="of CPU, for each parser")
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--templates", type=Path, help="chat templates, whose formats are learnt")
    given = flags.parse_args()
    signal.signal(signal.SIGPROF, interrupt)
    faults = 0
    for name in given.parsers or PARSERS:
        make_parsers, size = PARSERS[name]
        parsers = list(make_parsers(given.templates))
        faults += fuzz(name, parsers, size, given.seconds, random.Random(given.seed))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
