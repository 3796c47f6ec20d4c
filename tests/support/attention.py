"""Random inputs for an attention backend, and the formula that it must follow."""

import torch

from corral.workers.engines.hf.attention.interface import AttentionLayer, KVCache
from corral.workers.engines.hf.runner.batch import upload_arrays
from corral.workers.engines.hf.runner.dummy_steps import scored_sequences
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.scheduling.sequence import Chunk


def error(actual, expected):
    """The largest relative error of a row."""
    expected = expected.flatten(1).double()
    return float(((actual.flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)).max())


def tolerance(dtype):
    return max(2 * torch.finfo(dtype).eps, 1e-5)


class Attention:
    """One layer's random queries, keys and values for some sequences, and a cache of them."""

    def __init__(self, lengths, device, dtype, heads, sizes, block_size=8, sinks=False, **settings):
        torch.manual_seed(0)

        def random(*shape):
            return torch.randn(shape).to(device, dtype)

        sinks = 3 * random(heads[0]) if sinks else None
        self.layer = AttentionLayer(heads[0], 2 / sizes[0] ** 0.5, sinks=sinks, **settings)
        self.sequences = scored_sequences([[0] * length for length in lengths], block_size)
        self.queries = [random(length, heads[0], sizes[0]) for length in lengths]
        self.pairs = [[random(length, heads[1], size) for size in sizes] for length in lengths]
        self.cache = KVCache(sum(len(each.blocks) for each in self.sequences), block_size)
        for kind, cached in enumerate(self.cache.layer(0, *self.pairs[0])):
            cached.fill_(torch.nan)  # Nothing may read a slot that has not been written.
            cached[-block_size] = 0
            slots = self.plan([(n, 0, length) for n, length in enumerate(lengths)]).slots
            cached[slots] = torch.cat([pair[kind] for pair in self.pairs])

    def plan(self, spans):
        chunks = [Chunk.of(self.sequences[number], start, end) for number, start, end in spans]
        return StepPlan.of(chunks, self.cache.block_size)

    def run(self, backend, spans, padding=0):
        plan = self.plan(spans)
        query = torch.cat([self.queries[number][start:end] for number, start, end in spans])
        if padding:
            plan = plan.padded(len(plan) + padding, self.cache.spare_block)
        attend = backend.prepare(plan, upload_arrays(backend.index(plan), query.device))
        padded = torch.cat([query, query[:padding]])
        return attend(padded, *self.cache.layers[0], self.layer)[: len(query)]

    def formula(self, number, start, end):
        layer, query = self.layer, self.queries[number][start:end].double()
        key, value = (
            each.double().repeat_interleave(layer.heads // each.shape[1], dim=1)
            for each in self.pairs[number]
        )
        scores = torch.einsum("qhd,khd->hqk", query, key) * layer.scale
        if layer.softcap:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        behind = (torch.arange(start, end)[:, None] - torch.arange(len(key))).to(key.device)
        weights = scores.exp() * ((behind >= 0) & (behind < (layer.window or len(key))))
        totals = weights.sum(dim=2, keepdim=True)
        if layer.sinks is not None:
            totals += layer.sinks.double().exp()[:, None, None]
        return torch.einsum("hqk,khd->qhd", weights / totals, value)
