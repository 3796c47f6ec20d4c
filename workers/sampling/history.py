"""What the choice of a sequence's next token depends on."""

from corral.protocol.wire import Submit
from corral.workers.sampling.grammar import Matcher


class History:
    """A sequence's settings, its tokens so far and its place in its grammar."""

    def __init__(self, submit: Submit, matcher: Matcher | None = None) -> None:
        self.submit = submit
        self.matcher = matcher
        self.tokens = submit.prompt_ids + submit.resume_ids

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.submit.prompt_ids)

    def append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        if self.matcher and token_id not in self.submit.stop_ids:
            self.matcher.consume([token_id])
