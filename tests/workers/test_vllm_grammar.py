"""The grammar that vLLM's scheduler drives, by the calls that it makes."""

import numpy as np
import pytest
import torch

from corral.protocol.wire import Sampling, Submit
from corral.workers.engines.vllm.grammar import RequestGrammar
from corral.workers.sampling.grammar import Grammars
from tests.support import models

SIZE, STOP = 49152, 2


@pytest.fixture(scope="module")
def grammars():
    return Grammars(models.profile(models.SMOL), SIZE)


def ids(text):
    return [token for letter in text for token in models.tokenizer_of(models.SMOL).encode(letter)]


def start(grammars, pattern, resumed="", min_tokens=0):
    submit = Submit(
        [],
        99,
        stop_ids=frozenset([STOP, 10**6]),
        sampling=Sampling(min_tokens=min_tokens),
        resume_ids=ids(resumed),
        grammar=f"start: /{pattern}/",
    )
    reports = []
    return RequestGrammar(grammars, submit, reports.append), reports


def allowed(grammar):
    bitmask = torch.zeros(2, SIZE // 32, dtype=torch.int32)
    grammar.fill_bitmask(bitmask, 1)
    return np.unpackbits(bitmask[1].numpy().view(np.uint8), bitorder="little").nonzero()[0].tolist()


def test_a_resumed_answer_goes_on_in_the_middle_of_its_grammar(grammars):
    grammar, _ = start(grammars, "[12]3[45]", resumed="13")
    assert allowed(grammar) == ids("45")
    assert grammar.accept_tokens("", ids("5")) and allowed(grammar) == [STOP]
    assert grammar.accept_tokens("", [STOP]) and grammar.is_terminated()


def test_min_tokens_holds_off_the_stop_until_nothing_else_can_follow(grammars):
    grammar, _ = start(grammars, "[12]{1,3}", resumed="1", min_tokens=2)
    assert allowed(grammar) == ids("12")
    assert grammar.accept_tokens("", ids("2")) and allowed(grammar) == [STOP, *ids("12")]
    assert allowed(start(grammars, "[12]", resumed="1", min_tokens=9)[0]) == [STOP]


def test_drafts_are_checked_and_taken_back_without_a_trace(grammars):
    grammar, reports = start(grammars, "[12][34]")
    assert grammar.validate_tokens(ids("11")) == ids("1")
    assert grammar.validate_tokens([*ids("1"), STOP]) == ids("1")
    assert grammar.validate_tokens([*ids("1"), -1]) == ids("1")
    assert grammar.validate_tokens([*ids("24"), STOP, *ids("1")]) == [*ids("24"), STOP]
    assert grammar.accept_tokens("", [*ids("13"), STOP])
    grammar.rollback(2)
    assert allowed(grammar) == ids("34") and not grammar.is_terminated() and not any(reports)


def test_a_stop_before_the_end_is_rejected_and_changes_nothing(grammars):
    grammar, reports = start(grammars, "[12][34]")
    assert not grammar.accept_tokens("", [*ids("1"), STOP])
    assert allowed(grammar) == ids("12")
    assert reports == ["The answer cannot go on within its constraint."]
    assert grammar.accept_tokens("", ids("1")) and reports[-1] is None


@pytest.mark.parametrize(("pattern", "resumed"), [("(", ""), ("[12]", "3")])
def test_a_grammar_that_fails_raises_nothing_and_reports_why(grammars, pattern, resumed):
    grammar, reports = start(grammars, pattern, resumed)
    assert len(allowed(grammar)) == SIZE
    assert not grammar.accept_tokens("", ids("1"))
    assert reports[0].startswith("The constraint cannot be followed: ")
