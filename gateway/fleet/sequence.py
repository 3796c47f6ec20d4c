"""One sequence of a request, and which workers can go on with it."""

from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from corral.gateway.fleet.link import Link
from corral.protocol.features import missing_feature
from corral.protocol.wire import Submit


@dataclass(eq=False, slots=True)
class Sequence:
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
