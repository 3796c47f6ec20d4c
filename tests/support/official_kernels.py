"""The small kernels of the official vLLM's CPU runner that the older CPU build lacks, in torch.

They only move tokens, positions and biases about. Attention and the layers are the build's own.
"""

import itertools

import torch


def _requests(slots, starts):
    """Each request's place in the batch, its slot, and its tokens' rows."""
    spans = itertools.starmap(slice, itertools.pairwise(starts.tolist()))
    return zip(itertools.count(), slots.tolist(), spans, strict=False)


def gather_block_table_cpu(table, output, slots, counts, padded):
    output[:padded] = 0
    output[: len(slots)] = table[slots]


def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, size, is_enabled, padding):
    mapping[:] = padding
    for _, slot, rows in _requests(slots, starts) if is_enabled else ():
        mapping[rows] = table[slot, positions[rows] // size] * size + positions[rows] % size


def prepare_prefill_inputs_cpu(input_ids, following, slots, starts, tokens, prefilled, computed):
    for _, slot, rows in _requests(slots, starts):
        if computed[slot] < prefilled[slot]:
            input_ids[rows] = tokens[slot, computed[slot] :][: rows.stop - rows.start]


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths[:] = 0
    for place, slot, rows in _requests(slots, starts):
        lengths[place] = computed[slot] + rows.stop - rows.start
        positions[rows] = torch.arange(computed[slot], lengths[place])


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last, starts, lengths, prefilled, *_):
    for place, slot, rows in _requests(slots, starts):
        if lengths[place] > prefilled[slot]:
            input_ids[rows.stop - 1] = last[slot, 0]
    return starts[1 : len(slots) + 1].long() - 1


def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
    targets = torch.zeros(count, dtype=torch.int64)
    for _, slot, rows in _requests(slots, starts):
        targets[rows] = tokens[slot, computed[slot] + 1 :][: rows.stop - rows.start]
    return targets


def post_update_cpu(slots, computed, last, seen, sampled, counts, _, starts, tokens, lengths):
    for place, slot, rows in _requests(slots, starts):
        computed[slot] += rows.stop - rows.start
        if counts[place]:
            last[slot] = tokens[slot, lengths[slot]] = token = int(sampled[place, 0])
            lengths[slot] += 1
            if seen is not None:
                seen[slot, token] += 1


def apply_logit_bias_cpu(logits, slots, positions, *state):
    _, _, counts, token_ids, biases, least, stop_counts, _, stop_ids, _ = state
    for row, slot in enumerate(slots.tolist()):
        logits[row, token_ids[slot, : counts[slot]]] += biases[slot, : counts[slot]]
        if positions[row] + 1 < least[slot]:
            logits[row, stop_ids[slot, : stop_counts[slot]]] = -torch.inf


def gumbel_sample_cpu(logits, slots, temperatures, *_):
    noise = -torch.empty_like(logits).exponential_().log()
    return (logits + noise * (temperatures[slots] > 0)[:, None]).argmax(dim=1)


KERNELS = {name: kernel for name, kernel in globals().items() if name.endswith("_cpu")}
