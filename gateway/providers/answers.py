"""Reads a provider's chunks into deltas, in the order and form that workers' answers have."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from corral.errors import InvalidOutput, quote
from corral.gateway.constraints.calls import ToolUse
from corral.gateway.output.delta import Delta
from corral.gateway.output.stream import Usage
from corral.gateway.prompt.conversation import ToolCall
from corral.gateway.providers.signatures import with_signature

BYTES_IN_A_TOKEN = 4
"""For the estimate of a usage that the provider has not told."""

# The finish reasons of an answer that may be passed on. Any other means that it was broken off.
_ENDED = {"stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"}
_AT_LIMIT = {"length", "max_tokens", "model_length"}
# Gemini gives its own names, alone or after `content_filter:`.
_FILTERED = re.compile(r"content_filter|safety|recitation|blocklist|prohibited_content|spii")


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _CallPart(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: dict[str, dict[str, Any]] | None = None


class _Part(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallPart] | None = None
    images: list[Any] | None = None


class _Choice(Struct):
    index: int = 0
    delta: _Part | None = None
    message: _Part | None = None
    finish_reason: str | None = None
    stop_reason: Any = None
    """vLLM's name for the stop string."""


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: dict[str, Any] | None = None
    completion_tokens_details: dict[str, Any] | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


@dataclass
class _Call:
    index: int | None
    given_id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    signature: str = ""
    id: str = ""
    """What the client gets, once the call has been passed on."""
    sent: int = 0
    """How many pieces of its arguments have been passed on."""


class _AnswerReader:
    """Reads one choice. Its first call is passed on as it comes, and further ones at its end.

    A provider may send the pieces of several calls in any order.
    """

    def __init__(self, index: int, use: ToolUse | None) -> None:
        self._index = index
        tools = use.tools.values() if use else ()
        self._names = {alias: tool.name for tool in tools for alias in tool.names}
        self._is_parallel = not use or use.parallel
        self._texts: list[str] = []
        self._calls: list[_Call] = []
        self._late = Delta(index)
        self._finish_reason = ""
        self._stop_string: str | None = None

    @property
    def is_filtered(self) -> bool:
        return bool(_FILTERED.search(self._finish_reason))

    @property
    def is_finished(self) -> bool:
        return self._finish_reason in _ENDED or self._finish_reason in _AT_LIMIT

    def feed(self, choice: _Choice) -> Delta:
        part, delta = choice.delta or choice.message or _Part(), Delta(self._index)
        if part.images:
            raise InvalidOutput("The model answered with an image, and Corral passes on only text.")
        reasoning = part.reasoning_content or part.reasoning or ""
        (self._late if self._texts or self._calls else delta).reasoning += reasoning
        if text := part.content or part.refusal:
            self._texts.append(text)
            (self._late if self._calls else delta).text += text
        for piece in part.tool_calls or ():
            self._add(piece)
        if self._calls and self._calls[0].name and self._calls[0].arguments:
            delta.calls += self._unsent(self._calls[0])
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason.lower()
        if isinstance(choice.stop_reason, str):
            self._stop_string = choice.stop_reason
        return delta

    def end(self) -> Delta:
        """Return the rest of the answer, with its finish."""
        is_cut = self._finish_reason in _AT_LIMIT
        if not self._is_parallel:
            del self._calls[1:]  # Not every provider heeds `parallel_tool_calls`.
        delta = Delta(self._index, late=self._late or None, stop_string=self._stop_string)
        for call in self._calls:
            if not ("".join(call.arguments).strip() or is_cut):
                call.arguments.append("{}")
            if call.name or not is_cut:
                delta.calls += self._unsent(call)
        delta.is_models_slip = not is_cut and not all(map(_is_whole, self._calls))
        if is_cut or delta.is_models_slip:
            delta.finish = "length"
        else:
            # Gemini and others say `stop` after a call too.
            delta.finish = "tool_calls" if self._calls else "stop"
        return delta

    def whole(self) -> Delta:
        """Return the text and the calls of an answer that has ended."""
        calls = [ToolCall(each.id, each.name, "".join(each.arguments)) for each in self._calls]
        return Delta(self._index, "".join(self._texts), calls=calls)

    def _add(self, piece: _CallPart) -> None:
        function = piece.function or _Function()
        call = self._call_of(piece, function)
        call.name = call.name or function.name or ""
        if function.arguments:
            call.arguments.append(function.arguments)
        if signature := (piece.extra_content or {}).get("google", {}).get("thought_signature"):
            call.signature = str(signature)

    def _call_of(self, piece: _CallPart, function: _Function) -> _Call:
        """Return the call that a piece goes on with, or begins. Some providers number none."""
        last = next((each for each in reversed(self._calls) if each.index == piece.index), None)
        if not last or _begins_another(last, piece, function):
            last = _Call(piece.index, piece.id)
            self._calls.append(last)
        return last

    def _unsent(self, call: _Call) -> list[ToolCall]:
        if call.id and call.sent == len(call.arguments):
            return []
        if not call.id:
            if call.name not in self._names:
                raise InvalidOutput(
                    f"The model called {quote(call.name)}, which it was not offered."
                )
            call.name = self._names[call.name]
            is_usable = call.given_id and sum(call.given_id == c.given_id for c in self._calls) == 1
            call.id = (is_usable and call.given_id) or f"call_{secrets.token_hex(12)}"
            call.id = with_signature(call.id, call.signature) if call.signature else call.id
        arguments, call.sent = "".join(call.arguments[call.sent :]), len(call.arguments)
        return [ToolCall(call.id, call.name, arguments)]


def _begins_another(last: _Call, piece: _CallPart, function: _Function) -> bool:
    """Return whether a piece with the last call's index belongs to a new call."""
    if piece.id and last.given_id and piece.id != last.given_id:
        return True
    if not (function.name and last.name):
        return False
    # Some repeat the name in every piece, even in an empty last one.
    is_numbered = piece.id or piece.index is not None
    opens_arguments = (function.arguments or "").lstrip().startswith("{")
    if is_numbered and function.name == last.name and not opens_arguments:
        return False
    return _is_whole(last)


def _is_whole(call: _Call) -> bool:
    try:
        msgspec.json.decode("".join(call.arguments), type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return False
    return True


class ProviderStream:
    """Gathers the deltas and the usage of a provider's answers, as `OutputStream` does of workers'.

    No answer finishes before `end`, because the usage comes last and the stream may yet be cut.
    """

    def __init__(self, n: int, use: ToolUse | None, estimated_prompt_tokens: int) -> None:
        self.usage = Usage(estimated_prompt_tokens)
        """The provider's figures, and until it gives them an estimate."""
        self.unfinished = n
        self.finishes: dict[str, None] = {}
        self.has_begun = False
        self._readers = [_AnswerReader(index, use) for index in range(n)]
        self._deltas: dict[int, Delta] = {}
        self._bytes = 0
        self._is_estimate = True

    @property
    def is_filtered(self) -> bool:
        """Whether the provider's content filter has stopped an answer."""
        return any(reader.is_filtered for reader in self._readers)

    @property
    def is_finished(self) -> bool:
        """Whether the provider has ended each answer in the usual way."""
        return all(reader.is_finished for reader in self._readers)

    def feed(self, data: Any) -> None:
        """Read a chunk or a whole completion, or raise `ValueError` if it is neither."""
        chunk = msgspec.convert(data, _Chunk)
        for choice in chunk.choices or ():
            if not 0 <= choice.index < len(self._readers):
                raise ValueError("a choice that was not asked for")
            self._estimate(choice.delta or choice.message or _Part())
            self._keep(self._readers[choice.index].feed(choice))
        if chunk.usage and chunk.usage.prompt_tokens:
            self._take_usage(chunk.usage)

    def end(self) -> list[tuple[Delta, Delta]]:
        """Return each answer's last delta, for `finish`, and the whole answer, for its checks."""
        return [(reader.end(), reader.whole()) for reader in self._readers]

    def finish(self, last: Delta) -> None:
        self._keep(last)
        self.finishes[last.finish or ""] = None
        self.unfinished -= 1

    def take(self) -> list[Delta]:
        """Return what is new since the last call, as at most one delta for each answer."""
        deltas = [self._deltas[index] for index in sorted(self._deltas)]
        self._deltas.clear()
        return deltas

    def _keep(self, delta: Delta) -> None:
        if delta:
            self.has_begun = True
            self._deltas.setdefault(delta.index, Delta(delta.index)).extend(delta)

    def _estimate(self, part: _Part) -> None:
        texts = [part.content, part.refusal, part.reasoning_content or part.reasoning]
        texts += [call.function.arguments for call in part.tool_calls or () if call.function]
        self._bytes += sum(len(text.encode()) for text in texts if text)
        if self._is_estimate:
            self.usage.completion_tokens = -(-self._bytes // BYTES_IN_A_TOKEN)

    def _take_usage(self, given: _Usage) -> None:
        usage, self._is_estimate = self.usage, False
        usage.prompt_tokens = prompt = token_count(given.prompt_tokens)
        written = token_count(given.completion_tokens)
        # Gemini charges for thoughts, and has them only in the total.
        usage.completion_tokens = max(written, token_count(given.total_tokens) - prompt)
        cached = (given.prompt_tokens_details or {}).get("cached_tokens")
        usage.cached_tokens = min(token_count(cached), prompt)
        reasoning = (given.completion_tokens_details or {}).get("reasoning_tokens")
        usage.reasoning_tokens = token_count(reasoning) or usage.completion_tokens - written


def token_count(value: object) -> int:
    """Return a provider's figure as one that can be charged and stored."""
    return min(max(value, 0), 2**31) if isinstance(value, int) else 0
