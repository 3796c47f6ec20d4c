"""A span for each traced sequence on a worker."""

from collections import Counter

from opentelemetry.trace import Span, SpanKind

from corral.protocol.wire import Output, Submit
from corral.runtime.tracing import Tracer, end_span


class SequenceSpans:
    """Continues the gateway's trace. Token counts have Corral's names, or sums would double."""

    def __init__(self, worker_id: str, engine: str) -> None:
        self._tracer = Tracer("corral-worker")
        self._attributes = {"corral.worker.id": worker_id, "corral.worker.engine": engine}
        self.open: dict[int, Span] = {}
        self._tokens = Counter[int]()

    def begin(self, submit: Submit) -> None:
        if submit.trace_context and self._tracer.is_on:
            span = self._tracer.start("generate", SpanKind.SERVER, submit.trace_context)
            span.set_attributes(self._attributes)
            span.set_attribute("corral.sequence.prompt_tokens", len(submit.prompt_ids))
            span.set_attribute("corral.sequence.resumed_tokens", len(submit.resume_ids))
            self.open[submit.id] = span

    def note_output(self, output: Output) -> None:
        if not (span := self.open.get(output.id)):
            return
        if output.id not in self._tokens:
            span.add_event("first output")
            span.set_attribute("corral.sequence.cached_tokens", output.cached_tokens)
            if output.queue_seconds is not None:
                span.set_attribute("corral.queue_ms", round(output.queue_seconds * 1000))
        self._tokens[output.id] += len(output.token_ids)
        if output.finish:
            span.set_attribute("corral.sequence.output_tokens", self._tokens.pop(output.id))
            span.set_attribute("corral.sequence.finish", output.finish)
            end_span(self.open.pop(output.id), "engine_error" if output.finish == "error" else None)

    def close(self) -> None:
        self._tracer.close()
