"""The second half of a step: choosing and scoring tokens, and committing them to the sequences."""

import torch
from torch import Tensor

from corral.errors import InvalidRequest
from corral.protocol.wire import Logprob, Output
from corral.workers.engines.hf.scheduling.choices import TokenChoice, choices_after
from corral.workers.engines.hf.scheduling.sequence import Chunk
from corral.workers.sampling.sampler import Sampler, read_logprob
from corral.workers.sampling.transfer import Download, upload

# In float32, a whole step's log-probabilities would take gigabytes.
_SCORED_AT_ONCE = 256
_NOT_NUMBERS = "The model's logits are not numbers. If it runs in float16, try another --dtype."


class SampledStep:
    """A step's tokens and log-probabilities, which the device computes and the host reads once.

    A token is chosen after every token of a draft, as if the draft were right. Those choices count
    for as long as it is. So a draft changes how many tokens a step gives, and never which.
    """

    def __init__(self, chunks: list[Chunk], logits: Tensor, sampler: Sampler) -> None:
        """Queue the work. The step before must have been committed."""
        self._chunks = chunks
        self._choices: list[TokenChoice] = []
        self._choice_rows: list[int] = []
        self._choice_zero: dict[Chunk, int] = {}
        """The number of a chunk's choice after none of its draft. The others follow it."""
        self._known: list[tuple[int, int]] = []
        """The rows that score a token of a request, each with that token."""
        self._known_spans: dict[Chunk, slice] = {}
        self._scored_choices: dict[int, int] = {}
        """The choices that need log-probabilities, each with its place among them."""

        row = 0
        for chunk in chunks:
            if not chunk.sequence.has_ended:
                self._add(chunk, row, logits.shape[1])
            row += len(chunk.scored) + (len(chunk.draft) + 1 if chunk.completes else 0)

        chosen = self._sample(logits, sampler)
        self.token_ids = chosen.clamp(min=0)
        """The chosen tokens on the device, for the next step."""
        scores = self._score(logits, sampler)
        self._results = Download(torch.cat([chosen.float(), *scores]))

    @property
    def has_draft(self) -> bool:
        return any(chunk.draft for chunk in self._chunks)

    def commit(self) -> tuple[list[Output], dict[int, int]]:
        """Wait for the device, and advance the sequences.

        Return their outputs, and how many tokens to keep of each chunk that has a draft.
        """
        results = self._results.wait()
        tokens = results[: len(self._choices)].long().tolist()
        scores = results[len(self._choices) :]
        count = len(self._known) + len(self._scored_choices)
        self._scores = scores.view(count, -1).tolist() if count else []

        outputs, kept = [], {}
        for number, chunk in enumerate(self._chunks):
            sequence = chunk.sequence
            if sequence.has_ended:
                continue
            sequence.pending_choice = None
            if chunk in self._known_spans:
                sequence.prompt_logprobs += self._prompt_logprobs(chunk)
            if chunk in self._choice_zero:
                outputs += self._advance(chunk, tokens)
            if chunk.draft:
                sequence.computed = chunk.draft_start + chunk.accepted
                kept[number] = sequence.computed - chunk.start
        return outputs, kept

    def _add(self, chunk: Chunk, row: int, vocab_size: int) -> None:
        """Note what is to be chosen and scored from a chunk's logits, which start at `row`."""
        sequence, submit = chunk.sequence, chunk.sequence.submit
        first_known = len(self._known)
        for position in chunk.scored:
            self._known.append((row, sequence.tokens[position + 1]))
            row += 1
        # The step before may have forced further tokens, so that these logits come too early.
        if chunk.has_logits:
            self._known += [(row, token) for token in submit.score_next]
            accepted = chunk.accepted
            sequence.pending_choice = len(self._choices)
            self._choice_zero[chunk] = len(self._choices) - accepted
            for own_row, choice in enumerate(choices_after(chunk, vocab_size), row + accepted):
                if submit.logprobs is not None and submit.max_tokens:
                    self._scored_choices[len(self._choices)] = len(self._scored_choices)
                self._choices.append(choice)
                self._choice_rows.append(own_row)
        if len(self._known) > first_known:
            self._known_spans[chunk] = slice(first_known, len(self._known))

    def _sample(self, logits: Tensor, sampler: Sampler) -> Tensor:
        rows = upload(self._choice_rows, logits.device, torch.int64)
        if not self._choices:
            return rows
        return sampler.sample(logits.index_select(0, rows).float(), self._choices)

    def _score(self, logits: Tensor, sampler: Sampler) -> list[Tensor]:
        """Return the scores of the known tokens, and then of the chosen ones, flattened."""
        if not (self._known or self._scored_choices):
            return []

        def on_device(numbers: list[int]) -> Tensor:
            return upload(numbers, logits.device, torch.int64)

        rows = [row for row, _ in self._known]
        rows += [self._choice_rows[number] for number in self._scored_choices]
        known_ids = on_device([token for _, token in self._known])
        token_ids = torch.cat([known_ids, self.token_ids[on_device(list(self._scored_choices))]])
        most = max(chunk.sequence.submit.logprobs or 0 for chunk in self._chunks)
        alternatives = min(most, logits.shape[1])
        pieces = (each.split(_SCORED_AT_ONCE) for each in (on_device(rows), token_ids))
        return [
            sampler.score(logits.index_select(0, own_rows).float(), ids, alternatives).flatten()
            for own_rows, ids in zip(*pieces, strict=True)
        ]

    def _prompt_logprobs(self, chunk: Chunk) -> list[Logprob]:
        scores = self._scores[self._known_spans[chunk]]
        alternatives = chunk.sequence.submit.logprobs or 0
        in_prompt = [read_logprob(row, alternatives) for row in scores[: len(chunk.scored)]]
        return in_prompt + [read_logprob(row, 0) for row in scores[len(chunk.scored) :]]

    def _advance(self, chunk: Chunk, tokens: list[int]) -> list[Output]:
        """Give a chunk's sequence its token, and further ones while the draft is right."""
        outputs: list[Output] = []
        while True:
            number = self._choice_zero[chunk] + chunk.accepted
            output = self._advance_once(chunk, number, tokens[number])
            # An error goes by itself, because a gateway reads no tokens from it.
            if outputs and not output.error:
                outputs[0].token_ids += output.token_ids
                outputs[0].logprobs = [*outputs[0].logprobs, *output.logprobs] or ()
                outputs[0].finish = output.finish
            else:
                outputs.append(output)
            chunk.sequence.has_ended = bool(output.finish)
            if output.finish or not (chunk.draft and chunk.has_logits):
                return outputs

    def _advance_once(self, chunk: Chunk, number: int, token: int) -> Output:
        submit = chunk.sequence.submit
        if fault := self._choices[number].fault:
            return Output(submit.id, finish="invalid", error=fault)
        if token < 0:
            return Output(submit.id, finish="error", error=_NOT_NUMBERS)
        logprobs = []
        if number in self._scored_choices:
            scores = self._scores[len(self._known) + self._scored_choices[number]]
            logprobs.append(read_logprob(scores, submit.logprobs or 0))
        try:
            return chunk.sequence.advance(token, logprobs)
        except InvalidRequest as error:
            return Output(submit.id, finish="invalid", error=str(error))
