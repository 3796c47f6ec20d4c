"""`corral worker` with an engine that makes up tokens, scores and embeddings without delay."""

import asyncio
import random
from array import array

from corral.cli import main
from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.wire import Load, Logprob, Output
from corral.workers.engines import selection

SCORES = Logprob(-random.random(), [(500 + n, -random.random()) for n in range(20)])
VECTOR = array("f", [random.random() for _ in range(4096)]).tobytes()
# As many as vLLM scores in one step.
STEP_TOKENS = 8192


class InstantEngine:
    name, is_full, load = "synthetic", False, Load()
    vocab_size, cache_tokens = 2**20, 2**20
    features = STANDARD_FEATURES

    def __init__(self, checkpoint, profile, settings):
        self.context_length, self._embeds = profile.context_length, profile.kind == "embedding"
        self._running, self._cancelled = {}, set()

    def check(self):
        pass

    async def start(self):
        pass

    def close(self):
        pass

    def submit(self, submit):
        self._running[submit.id] = submit, 0

    def cancel(self, submit_id):
        self._cancelled.add(submit_id)

    async def steps(self):
        while True:
            await asyncio.sleep(0.001 * len(self._running) ** 0.5 or 0.005)
            outputs, budget = [], STEP_TOKENS
            for submit, done in list(self._running.values()):
                outputs.append(output := self._advance(submit, done))
                self._running[submit.id] = submit, done + 1
                if output.finish:
                    del self._running[submit.id]
                if (budget := budget - 1 - len(output.prompt_logprobs)) <= 0:
                    break
            yield outputs

    def _advance(self, submit, done):
        if submit.id in self._cancelled:
            return Output(submit.id, finish="cancelled")
        score = Logprob(SCORES.value, SCORES.alternatives[: submit.logprobs or 0])
        output = Output(submit.id, finish="length" if done + 1 >= submit.max_tokens else None)
        if submit.score_from and not done:
            output.prompt_logprobs = [score] * (len(submit.prompt_ids) - submit.score_from)
        if submit.max_tokens:
            output.token_ids, output.logprobs = [500], [score] * (submit.logprobs is not None)
        output.embedding = VECTOR * self._embeds
        return output


if __name__ == "__main__":
    selection.create_engine = InstantEngine
    main()
