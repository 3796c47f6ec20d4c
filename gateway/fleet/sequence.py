"""A request's sequences: which workers can go on with each, and where and when they ran."""

import time
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from opentelemetry.trace import Span, SpanKind

from corral.gateway.fleet.link import Link
from corral.protocol.features import missing_feature
from corral.protocol.wire import Output, Submit
from corral.runtime.tracing import Tracer, end_span, trace_context

# A request may have ten thousand inputs.
_MAX_TRACED_SEQUENCES = 16


@dataclass(eq=False, slots=True)
class DispatchedSequence:
    """One sequence, across all the workers that it runs on."""

    index: int
    submit: Submit
    generated: list[int] = field(default_factory=list)
    link: Link | None = None
    submit_id: int = 0
    sent_at: float | None = None
    """When it was sent to its worker, until that answers."""
    lost_workers: int = 0
    is_resuming: bool = False
    found_busy: set[Link] = field(default_factory=set)
    found_unable: dict[Link, str] = field(default_factory=dict)
    """The workers that could not load its adapter, with their reasons."""

    def __post_init__(self) -> None:
        self.generated += self.submit.resume_ids

    def lacking(self, link: Link) -> str | None:
        """Describe what the sequence needs from here on and the worker cannot do, if anything."""
        return missing_feature(self.remainder(link), link.worker.features)

    def able(self, links: list[Link]) -> list[Link]:
        """Return the links that can serve the whole answer or, if none can, more of it."""
        links = [link for link in links if not (link in self.found_unable or self.lacking(link))]
        submit = self.submit
        whole = submit.max_tokens
        more = min(max(len(self.generated) + 1, submit.sampling.min_tokens), whole)
        return [link for link in links if self._room(link) >= whole] or [
            link for link in links if self._room(link) >= more
        ]

    def remainder(self, link: Link, **changes: Any) -> Submit:
        """Return the submit that generates what is still missing, as far as the worker can."""
        return replace(
            self.submit,
            max_tokens=min(self.submit.max_tokens, self._room(link)),
            resume_ids=list(self.generated),
            score_from=None if self.generated else self.submit.score_from,
            **changes,
        )

    def _room(self, link: Link) -> int:
        return link.worker.context_length - len(self.submit.prompt_ids)


class Timeline:
    """Times a request, and records one span for each worker that a sequence runs on."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.span: Span | None = None
        """The request's own, if it is traced."""
        self.workers: dict[str, None] = {}
        """The ids of those that it ran on, with the latest last."""
        self.ready_at = 0.0
        """When its prompt was built, and it began to wait for its quota and a worker."""
        self.queue_seconds: float | None = None
        self.first_output_at: float | None = None
        self._spans: dict[DispatchedSequence, Span] = {}

    def note_ready(self) -> None:
        self.ready_at, self.first_output_at = time.monotonic(), None

    def note_sent(self, sequence: DispatchedSequence, link: Link) -> dict[str, str]:
        """Begin a sequence's span, and return the trace context for the worker."""
        sequence.sent_at = time.monotonic()
        if not self.span or sequence.index >= _MAX_TRACED_SEQUENCES:
            return {}
        span = self._tracer.start("sequence", SpanKind.CLIENT, trace_context(self.span))
        span.set_attribute("corral.worker.id", link.worker.id)
        span.set_attribute("corral.sequence.resumed_tokens", len(sequence.generated))
        self._spans[sequence] = span
        return trace_context(span)

    def note_begun(self, sequence: DispatchedSequence, link: Link, output: Output) -> None:
        """Note a sequence's first output from a worker."""
        self.note_worker(link)
        if self.first_output_at is None and sequence.sent_at:
            self.first_output_at = time.monotonic()
            if output.queue_seconds is not None:
                self.queue_seconds = sequence.sent_at - self.ready_at + output.queue_seconds
        sequence.sent_at = None

    def note_worker(self, link: Link) -> None:
        self.workers.pop(link.worker.id, None)
        self.workers[link.worker.id] = None

    def note_left(self, sequence: DispatchedSequence, finish: str) -> None:
        """End a sequence's span."""
        if span := self._spans.pop(sequence, None):
            span.set_attribute("corral.sequence.finish", finish)
            end_span(span, "worker_lost" if finish == "lost" else None)
