"""Explains a finished request in its log line and its span, without any of its user's text."""

import logging
import re
import time
from typing import Any

from opentelemetry.trace import Span

from corral.errors import CorralError
from corral.gateway.generation.context import RequestContext
from corral.runtime.tracing import end_span

log = logging.getLogger(__name__)

_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}
_GEN_AI_NAMES = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "route": "http.route",
    "status": "http.response.status_code",
}

# One that `quote` has cut short has no end, so all that follows it is left out.
_QUOTED_TEXT = re.compile(r'"(?:[^"\\…]|\\.)*+(?:(?P<end>")|(?s:.*))')
# Where a message goes on with another kind of value, or with a place in a schema.
_VALUE = re.compile(r"""["`{#]|(?<!\w)['\[]|(?<=it was )|(?<=, not )""")


def report(context: RequestContext, route: str, status: int) -> None:
    """Log a request, and end its span."""
    usage, error, timeline = context.bill.usage, context.error, context.timeline
    first_output = timeline.first_output_at
    asked = context.choice and context.choice.asked
    fields = {
        "request_id": context.request_id,
        "route": route,
        "status": status,
        "error": error and error.code,
        "param": error and error.param and _without_values(error.param),
        "cause": error and _cause(error),
        "key": context.caller.key,
        "person": context.caller.person,
        "team": context.bill.charge and context.bill.charge.payer.grant.team,
        "asked": asked if asked != context.model else None,
        "passed_by": [f"{model}:{code}" for model, code in context.passed_by.items()],
        "model": context.model,
        "revision": context.fingerprint,
        "job": context.job_id,
        "worker": next(reversed(timeline.workers), None),
        "workers": list(timeline.workers),
        "prompt_tokens": usage and usage.prompt_tokens,
        "cached_tokens": usage and usage.cached_tokens,
        "completion_tokens": usage and usage.completion_tokens,
        "finish_reason": ",".join(context.finishes),
        "queue_ms": _milliseconds(timeline.queue_seconds),
        "ttft_ms": _milliseconds(first_output and first_output - context.arrived),
        "ms": _milliseconds(time.monotonic() - context.arrived),
    }
    known = {name: value for name, value in fields.items() if value not in (None, "", [])}
    log.info("request", extra={"fields": known})
    if timeline.span:
        _end(timeline.span, known)


def _cause(error: CorralError) -> str:
    """Return an error's message without the values that it quotes from the request."""
    cause = _without_values(str(error))
    # A provider's words, which follow a colon too, may repeat the prompt.
    is_relayed = cause.startswith("The provider of ")
    if ": " not in cause or (error.status >= 500 and not is_relayed):
        return cause
    # After a colon come lists of names, or a library's words about a value.
    opening = cause.partition(": ")[0]
    return opening.rpartition(". ")[0] or opening


def _without_values(text: str) -> str:
    unquoted = _QUOTED_TEXT.sub(lambda quoted: "…" if quoted["end"] else '"', text)
    before, *after = _VALUE.split(unquoted, maxsplit=1)
    return f"{before[:300]}…" if after else before[:300]


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


def _end(span: Span, fields: dict[str, Any]) -> None:
    """End a span with the log line's fields, under the names of the GenAI conventions."""
    fields = dict(fields)
    route, model = fields["route"], fields.pop("model", None)
    if operation := _OPERATIONS.get(route):
        span.set_attributes({"gen_ai.operation.name": operation, "gen_ai.provider.name": "corral"})
    span.update_name(f"{operation} {model or ''}".strip() if operation else f"POST {route}")
    if model:
        span.set_attributes(
            {"gen_ai.request.model": fields.pop("asked", model), "gen_ai.response.model": model}
        )
    if finishes := fields.pop("finish_reason", None):
        span.set_attribute("gen_ai.response.finish_reasons", finishes.split(","))
    error, cause = fields.pop("error", None), fields.pop("cause", None)
    for name, value in fields.items():
        span.set_attribute(_GEN_AI_NAMES.get(name, f"corral.{name}"), value)
    end_span(span, error, cause)
