"""What every engine must do alike, against transformers, through the real `openai` client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.batches import batch_when, lines_of, results_in, start_batch
from harness.processes import wait_until
from tests.support import models
from tests.support.greedy import LENGTH, TOPICS, answer, answer_all, ask, expected, spelling_of
from tests.support.models import SMOL

pytestmark = pytest.mark.slow


def test_greedy_equals_generate_alone_and_after_a_cache_hit(api):
    topic = "the lighthouse keeper who counted ships for forty years, " * 4
    (cold, cached_before), (warm, cached_after) = answer(api, topic), answer(api, topic)
    assert cold == warm == expected(SMOL, topic)
    assert cached_before < cached_after >= len(models.chat_ids(SMOL, ask(topic))) - 32


def test_greedy_equals_generate_among_sixteen(api):
    assert answer_all(api) == [expected(SMOL, topic) for topic in TOPICS]


def test_a_batch_beside_a_live_request_equals_generate(api):
    topics = TOPICS[:4]
    bodies = [{"messages": ask(topic), "max_tokens": LENGTH, "temperature": 0} for topic in topics]
    batch = start_batch(api.client, lines_of(bodies))
    batch_when(api.client, batch, lambda now: api.load()[0] or now.request_counts.completed)
    assert answer(api, "tea")[0] == expected(SMOL, "tea")
    results = results_in(api.client, batch_when(api.client, batch).output_file_id)
    texts = [each["response"]["body"]["choices"][0]["message"]["content"] for each in results]
    assert texts == [expected(SMOL, topic)[1] for topic in topics]


def test_repetition_penalty_equals_transformers(api):
    ids = models.reference_ids(SMOL, models.chat_ids(SMOL, ask("rain")), 20, repetition_penalty=1.4)
    text, _ = api.say(ask("rain"), max_tokens=20, repetition_penalty=1.4)
    assert (
        text
        == models.reference_tokenizer(SMOL).decode(ids)
        != api.say(ask("rain"), max_tokens=20)[0]
    )


def test_a_seed_gives_the_same_answers_alone_and_under_load(api):
    def draw(seed):
        reply = api.chat(ask("rain"), temperature=1, seed=seed, n=2, max_tokens=16)
        return [choice.message.content for choice in reply.choices]

    if api.server:
        with pytest.raises(openai.BadRequestError, match="No worker of m can sample with a seed"):
            draw(1)
        assert api.say(seed=1, max_tokens=2) == api.say(max_tokens=2)
        return
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(draw, [1, 2, -3, 2**70]))
    assert draw(1) == together[0]
    assert len({text for texts in together for text in texts}) == 8


def test_min_tokens_and_ignore_eos_outlast_a_model_that_wants_to_stop(api):
    def outcome(**fields):
        reply = api.chat(logit_bias={"2": 100}, max_tokens=6, **fields)
        return reply.usage.completion_tokens, reply.choices[0].finish_reason

    assert outcome() == (1, "stop")
    assert outcome(min_tokens=3) == (4, "stop")
    assert outcome(ignore_eos=True) == (6, "length")


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("form", ["text", "ids", "batch"])
def test_echo_scores_the_prompt_as_a_forward_pass_does(api, form, max_tokens):
    texts = ["Snow is cold.", "A much longer sentence, of more than one block, about 🦩."]
    ids = models.reference_tokenizer(SMOL)(texts)["input_ids"]
    prompt = {"text": texts[0], "ids": ids[0], "batch": ids}[form]
    choices = api.complete(prompt, echo=True, logprobs=1, max_tokens=max_tokens).choices
    assert len(choices) == (2 if form == "batch" else 1)
    for choice, text, prompt_ids in zip(choices, texts, ids, strict=False):
        rows, scores = models.reference_logprobs(SMOL, prompt_ids), choice.logprobs
        following = [*prompt_ids[1:], int(rows[-1].argmax())][: len(prompt_ids) - 1 + max_tokens]
        assert choice.text.startswith(text)
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(
            rows[range(len(following)), following].tolist(), abs=1e-3
        )
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == pytest.approx(rows.amax(-1).tolist()[: len(following)], abs=1e-3)
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_chat_logprobs_are_the_models_own(api):
    (entry,) = (
        api.chat(ask("tea"), max_tokens=1, logprobs=True, top_logprobs=5)
        .choices[0]
        .logprobs.content
    )
    values, ids = models.reference_logprobs(SMOL, models.chat_ids(SMOL, ask("tea")))[-1].topk(5)
    assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values.tolist(), abs=1e-3)
    assert [bytes(top.bytes) for top in entry.top_logprobs] == list(
        map(spelling_of(SMOL), ids.tolist())
    )


def test_empty_stops_and_null_fields_change_nothing(api):
    question = "What is the capital of France?"
    plain = api.say(question, max_tokens=60)
    assert plain[1] == "stop"
    for stop in (None, "", [], [""]):
        assert api.say(question, max_tokens=60, stop=stop) == plain


def test_every_listed_end_id_stops(api):
    for stop_id in (0, 2):
        assert api.say(logit_bias={str(stop_id): 100}, max_tokens=20) == ("", "stop")


@pytest.mark.parametrize(
    "fields", [{"top_k": 1}, {"top_p": 0}, {"top_p": 0.001}, {"min_p": 1}], ids=str
)
def test_the_narrowest_sampling_is_greedy(api, fields):
    assert api.say(ask("rain"), max_tokens=8, temperature=1.5, **fields) == api.say(
        ask("rain"), max_tokens=8
    )


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_count_the_answer_as_openai_defines_them(api, penalty):
    prompt, said = models.reference_tokenizer(SMOL).encode("ha ha ha ha ha ha"), []
    for _ in range(6):
        row = models.reference_logprobs(SMOL, prompt + said)[-1]
        for token in said if penalty == "frequency_penalty" else set(said):
            row[token] -= 2
        said.append(int(row.argmax()))
    text = api.complete(prompt, max_tokens=6, **{penalty: 2}).choices[0].text
    assert text == models.reference_tokenizer(SMOL).decode(said)


def test_the_context_is_used_to_its_last_token(api):
    assert api.complete([100] * 1023).usage.completion_tokens == 1
    scores = api.complete([100] * 1024, echo=True, max_tokens=0, logprobs=0).choices[0].logprobs
    assert len(scores.token_logprobs) == 1024
    assert api.complete([100], echo=True, max_tokens=0, logprobs=0).choices[
        0
    ].logprobs.token_logprobs == [None]


def test_a_client_that_leaves_is_cancelled_and_the_load_says_so(api):
    with api.chat(stream=True, ignore_eos=True, n=3) as chunks:
        next(chunks)
        wait_until(lambda: api.load() == (3, 0))
    assert wait_until(lambda: api.load() == (0, 0), seconds=10)
