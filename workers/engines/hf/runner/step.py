"""One step's tensor work: run the chunks, score the prompts, choose the next tokens."""

import torch
from torch import Tensor

from corral.errors import InvalidRequest
from corral.protocol.wire import Output
from corral.workers.engines.hf.runner.packed import PackedRunner, Runner
from corral.workers.engines.hf.scheduling.sequence import Chunk, Sequence
from corral.workers.sampling.sampler import sample, score

# In float32, a whole step's log-probabilities would take gigabytes.
_SCORED_AT_ONCE = 256


@torch.inference_mode()
def compute_step(runner: Runner, chunks: list[Chunk]) -> list[Output]:
    """Run the chunks, and return an output for each that reaches its sequence's last token.

    A draft is checked by sampling as usual: while the token chosen is the one drafted, the logits
    of the next are at hand. So a draft changes how many tokens a step gives, and never which.
    """
    logits = runner.run(chunks)
    last_rows, row = {}, 0
    for chunk in chunks:
        _score_prompt(chunk, logits[row:])
        if chunk.completes:
            last_rows[chunk] = row + len(chunk.scored)
        row += len(chunk.logit_positions)

    outputs: dict[Chunk, Output] = {}
    faults: list[Output] = []
    choosing = list(last_rows)
    while choosing:
        rows = [last_rows[chunk] + chunk.accepted for chunk in choosing]
        chosen = _choose(logits, rows, [chunk.sequence for chunk in choosing])
        pairs = list(zip(choosing, chosen, strict=True))
        for chunk, output in pairs:
            if output.error:
                faults.append(output)  # By itself, because a gateway reads no tokens from it.
            else:
                outputs[chunk] = _joined(outputs[chunk], output) if chunk in outputs else output
        choosing = [chunk for chunk, output in pairs if chunk.has_logits and not output.finish]

    if isinstance(runner, PackedRunner):
        for chunk in (chunk for chunk in chunks if chunk.draft):
            chunk.sequence.computed += chunk.accepted
            runner.keep(chunk, chunk.sequence.computed - chunk.start)
    return [*outputs.values(), *faults]


def _score_prompt(chunk: Chunk, logits: Tensor) -> None:
    sequence = chunk.sequence
    following = sequence.tokens[chunk.scored.start + 1 : chunk.scored.stop + 1]
    for start in range(0, len(following), _SCORED_AT_ONCE):
        tokens = following[start : start + _SCORED_AT_ONCE]
        rows = logits[start : start + len(tokens)]
        sequence.prompt_logprobs += score(rows, tokens, sequence.submit.logprobs or 0)


def _choose(logits: Tensor, rows: list[int], sequences: list[Sequence]) -> list[Output]:
    """Advance each sequence by a token from its row of the logits."""
    candidates = logits[rows].float()
    faults = [
        _constrain(row, sequence) for row, sequence in zip(candidates, sequences, strict=True)
    ]
    tokens = sample(candidates, sequences)
    return [
        fault or _advance(sequence, token, logits[row : row + 1])
        for fault, sequence, token, row in zip(faults, sequences, tokens, rows, strict=True)
    ]


def _joined(earlier: Output, later: Output) -> Output:
    earlier.token_ids += later.token_ids
    earlier.logprobs = [*earlier.logprobs, *later.logprobs] or ()
    earlier.finish = later.finish
    return earlier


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
