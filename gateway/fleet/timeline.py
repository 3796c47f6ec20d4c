"""Where and when a request ran, for its log line and its trace."""

import time

from opentelemetry.trace import Span, SpanKind

from corral.gateway.fleet.link import Link
from corral.gateway.fleet.sequence import Sequence
from corral.protocol.wire import Output
from corral.runtime.tracing import Tracer, end_span, trace_context

# A request may have ten thousand inputs.
_MAX_TRACED_SEQUENCES = 16


class Timeline:
    """Follows a request's sequences. Each stay of one at a worker is a span."""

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
        self._stays: dict[Sequence, Span] = {}

    def note_ready(self) -> None:
        self.ready_at, self.first_output_at = time.monotonic(), None

    def note_sent(self, sequence: Sequence, link: Link) -> dict[str, str]:
        """Begin a stay, and return the trace context for the worker."""
        sequence.sent_at = time.monotonic()
        if not self.span or sequence.index >= _MAX_TRACED_SEQUENCES:
            return {}
        span = self._tracer.start("sequence", SpanKind.CLIENT, trace_context(self.span))
        span.set_attribute("corral.worker.id", link.worker.id)
        span.set_attribute("corral.sequence.resumed_tokens", len(sequence.generated))
        self._stays[sequence] = span
        return trace_context(span)

    def note_begun(self, sequence: Sequence, link: Link, output: Output) -> None:
        """Note the first output of a stay."""
        self.note_worker(link)
        if self.first_output_at is None and sequence.sent_at:
            self.first_output_at = time.monotonic()
            if output.queue_seconds is not None:
                self.queue_seconds = sequence.sent_at - self.ready_at + output.queue_seconds
        sequence.sent_at = None

    def note_worker(self, link: Link) -> None:
        self.workers.pop(link.worker.id, None)
        self.workers[link.worker.id] = None

    def note_left(self, sequence: Sequence, finish: str) -> None:
        """End a stay."""
        if span := self._stays.pop(sequence, None):
            span.set_attribute("corral.sequence.finish", finish)
            end_span(span, "worker_lost" if finish == "lost" else None)
