"""OpenTelemetry spans. They are off unless the `OTEL_*` variables say where to send them."""

import logging
import os
import threading
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from corral import __version__
from corral.errors import SetupError, first_line

log = logging.getLogger(__name__)

_PROPAGATOR = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 2


class Tracer:
    """Starts one role's spans. It leaves the global provider to the libraries that use that."""

    def __init__(self, service: str) -> None:
        try:
            self._provider = _provider(service)
        except ValueError as error:
            raise SetupError(f"An OTEL_* variable is wrong: {first_line(error)}") from error
        self._tracer = self._provider and self._provider.get_tracer("corral", __version__)

    @property
    def is_on(self) -> bool:
        return self._provider is not None

    def start(self, name: str, kind: SpanKind, parent: Mapping[str, str]) -> Span:
        """Start a span below the one that the `traceparent` in `parent` names, if any."""
        span: Span = self._tracer.start_span(name, _PROPAGATOR.extract(parent), kind)
        return span

    def close(self) -> None:
        """Send the spans that still wait, but do not wait long for a collector that is away."""
        if self._provider:
            sending = threading.Thread(target=self._provider.shutdown, daemon=True)
            sending.start()
            sending.join(_FLUSH_SECONDS)


def trace_context(span: Span) -> dict[str, str]:
    """Return the `traceparent` and `tracestate` that make a span the parent of another."""
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
    return carrier


def end_span(span: Span, error_type: str | None = None, description: str | None = None) -> None:
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR, description)
    span.end()


def _provider(service: str) -> Any:
    if not (names := _exporter_names()):
        return None
    try:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        # Not an error: a platform may set the variables for every program that it runs.
        log.warning("No spans are sent. %s", SetupError.missing_extra("Tracing", "otel"))
        return None
    ours = Resource.create({"service.name": service, "service.version": __version__})
    provider = TracerProvider(
        resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    installed = entry_points(group="opentelemetry_traces_exporter")
    for name in names:
        if name in installed.names:
            provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
        else:
            log.warning("No spans are sent to %s: that exporter is not installed", name)
    return provider


def _exporter_names() -> list[str]:
    """Return the names of the exporters that the variables ask for."""

    def otlp_setting(name: str) -> str | None:
        for_traces = os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
        return for_traces or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")

    if os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    wanted = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if otlp_setting("ENDPOINT") else "none")
    otlp = "otlp_proto_grpc" if otlp_setting("PROTOCOL") == "grpc" else "otlp_proto_http"
    names = [name.strip() for name in wanted.lower().split(",")]
    return [otlp if name == "otlp" else name for name in names if name != "none"]
