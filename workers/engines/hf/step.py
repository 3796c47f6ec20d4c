"""One step's tensor work: run the chunks, score the prompts, choose the next tokens."""

import torch
from torch import Tensor

from corral.errors import InvalidRequest
from corral.protocol.wire import Output
from corral.workers.engines.hf.runners import Runner
from corral.workers.engines.hf.sequence import Chunk, Sequence
from corral.workers.sampling.sampler import sample, score


@torch.inference_mode()
def compute_step(runner: Runner, chunks: list[Chunk]) -> list[Output]:
    """Run the chunks, and return an output for each that reaches its sequence's last token."""
    logits = runner.run(chunks)
    sequences, last_rows, row = [], [], 0
    for chunk in chunks:
        sequence = chunk.sequence
        if scored := chunk.scored:
            sequence.prompt_logprobs += score(
                logits[row : row + len(scored)],
                sequence.tokens[scored.start + 1 : scored.stop + 1],
                sequence.submit.logprobs or 0,
            )
            row += len(scored)
        if chunk.completes:
            sequences.append(sequence)
            last_rows.append(row)
            row += 1
    if not sequences:
        return []

    candidates = logits[last_rows].float()
    faults = [
        _constrain(row, sequence) for row, sequence in zip(candidates, sequences, strict=True)
    ]
    tokens = sample(candidates, sequences)
    return [
        fault or _advance(sequence, token, logits[row : row + 1])
        for fault, sequence, token, row in zip(faults, sequences, tokens, last_rows, strict=True)
    ]


def _constrain(row: Tensor, sequence: Sequence) -> Output | None:
    """Apply the grammar to a row of logits. Return an error output if the grammar fails."""
    try:
        if sequence.matcher:
            allowed = torch.frombuffer(sequence.matcher.allowed(), dtype=torch.uint8)
            row.masked_fill_(allowed.to(row.device) == 0, -torch.inf)
    except InvalidRequest as error:
        return Output(sequence.submit.id, finish="invalid", error=str(error))
    return None


def _advance(sequence: Sequence, token: int | None, logits: Tensor) -> Output:
    submit = sequence.submit
    if token is None:
        problem = "The model's logits are not numbers. If it runs in float16, try another --dtype."
        return Output(submit.id, finish="error", error=problem)
    if following := submit.score_next:
        sequence.prompt_logprobs += score(logits.expand(len(following), -1), following, 0)
    logprobs = []
    if submit.logprobs is not None and submit.max_tokens:
        logprobs = score(logits, [token], submit.logprobs)
    try:
        return sequence.advance(token, logprobs)
    except InvalidRequest as error:
        return Output(submit.id, finish="invalid", error=str(error))
