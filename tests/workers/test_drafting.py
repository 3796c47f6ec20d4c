"""Drafts change how many tokens a step gives, and never which."""

import random

import pytest
import torch

from corral.protocol.wire import Sampling, Submit
from corral.workers.engines.hf.runner.step import SampledStep
from corral.workers.engines.hf.scheduling.drafting import PromptLookup
from tests.support import models
from tests.support.devices import PIPELINES
from tests.support.hf_engine import run, start, tokens, varied_submits


def test_the_draft_follows_the_longest_match_and_then_the_latest():
    assert PromptLookup([1, 2, 3, 4, 9, 2, 5, 1, 2]).draft(2, 0).tokens == [3, 4]
    assert PromptLookup([1, 2, 3, 1, 2, 4, 5, 1, 2]).draft(2, 0).tokens == [4, 5]
    assert PromptLookup([7, 8, 7, 8]).draft(5, 0).tokens == [7, 8, 7, 8, 7]
    assert PromptLookup([7, 8, 9, 7]).draft(3, 0, unknown=1).tokens == [9, 7, 8]
    assert PromptLookup([1, 2, 3]).draft(5, 0.01) == PromptLookup([1]).draft(5, 0.01) == ([], 0)


def test_drafts_grow_while_a_text_is_copied_and_end_when_guesses_fail():
    source = list(range(100, 200))
    text = [*source, 1]
    lookup, lengths = PromptLookup(text), []
    for token in source[:40]:
        text.append(token)
        lengths.append(len(lookup.draft(8, 0.3).tokens))
    assert lengths[0] == 0 and lengths == sorted(lengths) and lengths[-1] == 8
    assert 7 <= lookup.draft(8, 0.3).gain < 8

    choose = random.Random(0).choice
    for _ in range(200):
        text.append(choose(source))
    assert lookup.draft(8, 0.15).tokens == []


@pytest.mark.parametrize(("device", "overlap"), PIPELINES)
@pytest.mark.parametrize(
    "architecture", ["mistral", "gemma2", "granitemoehybrid", "lfm2", "qwen3_5_text"]
)
def test_the_answer_is_the_same_with_and_without_drafts(
    architecture, device, overlap, tmp_path, monkeypatch
):
    folder, checked = models.make_offline(tmp_path, architecture), []

    def noting_drafts(step, commit=SampledStep.commit):
        results = commit(step)
        checked.extend((each.accepted, len(each.draft)) for each in step._chunks if each.draft)
        return results

    monkeypatch.setattr(SampledStep, "commit", noting_drafts)
    plain = run(
        start(folder, "draft_tokens=0", "async_scheduling=false", device=device), varied_submits()
    )
    assert not checked
    engine = start(folder, overlap, device=device)
    alone = [run(engine, [submit])[0] for submit in varied_submits()]
    # The second time, they also start from what the drafts have left in the cache.
    for results in (alone, run(engine, varied_submits())):
        for drafted, expected in zip(results, plain, strict=True):
            assert (tokens(drafted), drafted[-1].finish) == (tokens(expected), expected[-1].finish)
            assert logprobs(drafted) == pytest.approx(logprobs(expected), abs=2e-3)
    assert sum(map(len, alone)) < sum(map(len, plain)) * 0.8
    assert {(right > 0, right == length) for right, length in checked} == {
        (False, False),
        (True, False),
        (True, True),
    }


def logprobs(outputs):
    return [
        number
        for output in outputs
        for logprob in output.logprobs
        for number in (logprob.value, *(each for pair in logprob.alternatives for each in pair))
    ]


def test_tokens_before_a_fault_in_the_same_step_are_delivered(tmp_path):
    engine = start(models.make_offline(tmp_path, "llama"))
    stock = engine._pipeline.runner.run

    def spoiled(plan, previous):
        logits = stock(plan, previous)
        logits[2:] = torch.nan
        return logits

    engine._pipeline.runner.run = spoiled
    sampling = Sampling(temperature=0, logit_bias={300: 99.0})
    (outputs,) = run(engine, [Submit([300] * 12, 20, sampling=sampling)])
    assert [(len(each.token_ids), each.finish) for each in outputs] == [
        (1, None),
        (2, None),
        (0, "error"),
    ]
